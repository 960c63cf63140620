"""The entry point. It runs in every vLLM process, so it leaves the rest of our code unimported."""

CONNECTOR_NAME = "MooncakeShmConnector"
# `make test` sets each of these up, and runs whole engines of the last.
TESTED_RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")
USE_A_TESTED_RELEASE = f"Use vLLM {TESTED_RELEASES[0]} to {TESTED_RELEASES[-1]}"


def register() -> None:
    """Make the connector selectable by name. Never raises: we may not even be selected."""
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        from . import launch

        launch.install()
        KVConnectorFactory.register_connector(CONNECTOR_NAME, f"{__name__}.connector", CONNECTOR_NAME)
    except ValueError:
        pass  # vLLM loads its plugins more than once.
    except Exception as error:
        import logging

        logging.getLogger("vllm.mooncake_conn").warning(
            "mooncake-conn cannot register with this vLLM (%r), so %s is not available. %s.",
            error,
            CONNECTOR_NAME,
            USE_A_TESTED_RELEASE,
        )
