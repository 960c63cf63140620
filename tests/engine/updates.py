"""What a training loop does to an engine. Each function takes the `LLM`, and runs in its process."""

from pathlib import Path

from tests.engine.answers import ROUNDING, Answer

TRANSFER = {"weight_transfer_config": {"backend": "ipc"}}


def read_tensors(folder, part=""):
    from safetensors.torch import load_file

    return [item for item in load_file(Path(folder) / "model.safetensors").items() if part in item[0]]


def receive_from_files():
    """Goes in `prepare`. vLLM's transports need CUDA, so its IPC engine reads each chunk from a checkpoint instead."""
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine

    def update_weights(engine, chunk):
        engine.model.load_weights(read_tensors(chunk["folder"], chunk["part"]))

    IPCWeightTransferEngine.update_weights = update_weights


def transfer(llm, *folders, parts=("embed", "self_attn", "mlp", "norm", "lm_head")):
    """vLLM's weight-update calls. With several folders, each rank gets its own."""
    llm.collective_rpc("start_weight_update")
    for part in parts:
        chunks = [{"folder": str(folder), "part": part} for folder in folders]
        llm.collective_rpc("update_weights", args=(chunks if len(chunks) > 1 else chunks[0],))
    llm.collective_rpc("finish_weight_update")


def load_as_trl_does(llm, folder, part=""):
    """One tensor after another, from a trainer in the engine's own process. Other ranks can only be called."""
    if llm.llm_engine.vllm_config.parallel_config.tensor_parallel_size > 1:
        load_in_workers(llm, folder, part)
        return
    model = llm.llm_engine.model_executor.driver_worker.get_model()
    for item in read_tensors(folder, part):
        model.load_weights([item])


def load_in_workers(llm, folder, part=""):
    llm.collective_rpc(lambda worker: bool(worker.get_model().load_weights(read_tensors(folder, part))))


def reload_files(llm, folder):
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def sleep_deeply(llm):
    llm.sleep(level=2)
    llm.wake_up()


def generate_across_update(llm, prompt, folder, *, clears_cache):
    """Pauses with `keep` after the request's first step, and updates the weights."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    sampling = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, max_tokens=40)
    engine.add_request("across", {"prompt_token_ids": prompt}, sampling)
    outputs = []
    while not outputs:
        outputs = engine.step()
    llm.sleep(level=int(clears_cache), mode="keep")
    transfer(llm, folder)
    llm.wake_up()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    completion = outputs[-1].outputs[0]
    tokens = list(completion.token_ids)
    logprobs = [step[token].logprob for token, step in zip(tokens, completion.logprobs, strict=True)]
    return Answer(tokens, logprobs, 0, 0, ROUNDING["float32"])
