"""Downloads a text model with safetensors weights from the Hugging Face Hub, once, and prints its folder.

It asks for each file by name, since some mirrors serve a model's files but do not list them.
"""

import functools
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUIRED_FILES = ("tokenizer_config.json", "tokenizer.json")
OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")
SHARD_INDEX = "model.safetensors.index.json"


def fetch_model(name=MODEL):
    """Returns the folder of a Hub name, or a local folder as it is. Exits with one line if it cannot."""
    if os.path.isdir(name):
        return name
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()  # It would report each retry.
    with suppress(Exception):
        return _download(name, local_files_only=True)
    try:
        return _download(name)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"Cannot fetch {name}: {cause} Check the name, the network and HF_ENDPOINT, or give a local folder.")


def _download(name, **options):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(name, "config.json", **options)).parent
    download = functools.partial(hf_hub_download, name, revision=folder.name, **options)  # All from one commit.
    for file in (*OPTIONAL_FILES, SHARD_INDEX):
        with suppress(EntryNotFoundError):
            download(file)
    weights = ["model.safetensors"]
    if (folder / SHARD_INDEX).exists():
        weights = sorted(set(json.loads((folder / SHARD_INDEX).read_bytes())["weight_map"].values()))
    for file in (*REQUIRED_FILES, *weights):
        try:
            download(file)
        except EntryNotFoundError:
            raise LookupError(f"There is no {file}, which this needs.") from None
    return str(folder)


if __name__ == "__main__":
    print(fetch_model(*sys.argv[1:2]))
