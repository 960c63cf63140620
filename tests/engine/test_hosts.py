"""Whole engines on two hosts, each of which is a mount namespace with a /dev/shm of its own."""

import contextlib
import functools

import pytest

from tests.cli.program import Program
from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served
from tests.engine.process import Process
from tests.engine.rig import Server, _act_as_on_a_gpu, _options, _serve, command_line, free_port
from tests.pool.host import bind_for_this_process, needs_namespaces

PROMPT = random_prompt(257)
HIT = 256


def become_host(folder):
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    bind_for_this_process(folder, "/dev/shm")
    # The ranks then reduce through gloo, as on two machines.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


@contextlib.contextmanager
def engine_on(hosts, model, **parallelism):
    nodes = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port(), "distributed_executor_backend": "mp"}
    options = nodes | parallelism | {"enable_prefix_caching": False}
    settings = {"capacity": "16MiB"}
    flags = command_line(_options(model, settings, "kv_both", options) | {"model": None, "node_rank": 1})
    with Process() as second:
        second.run(_act_as_on_a_gpu)
        second.run(become_host, hosts[1])
        second._send(_serve, [str(model.path), *flags, "--headless"])
        try:
            prepare = functools.partial(become_host, hosts[0])
            with Server(model, settings, prepare=prepare, **options) as server:
                yield server
        finally:
            print(second.log)


@needs_namespaces
@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_an_engine_on_two_hosts_survives_its_death_and_one_hosts_losses(llama, reference, pool_dir, parallelism):
    """The hosts' folders are on one tmpfs, as those of two pods on one node can be."""
    hosts = [pool_dir / name for name in "ab"]
    for host in hosts:
        host.mkdir()
    cold = reference.generate(PROMPT)
    far = Program("--directory", hosts[1])
    with engine_on(hosts, llama, **{parallelism: 2}) as server:
        assert_served(server, PROMPT, cold, 0)
        assert not server.messages("WARNING")
        assert [len(list(host.glob("*.blocks/*"))) for host in hosts] == [8, 8]
    with engine_on(hosts, llama, **{parallelism: 2}) as server:
        assert_served(server, PROMPT, cold, HIT)
        assert "Its ranks here: 1." in far("status")

        for removal in ([], ["--remove"]):
            far("clear", "--yes", *removal)
            assert_served(server, PROMPT, cold, 0, failed_loads=1)
            assert_served(server, PROMPT, cold, HIT)

        far("resize", "128KiB")
        num_left = far.json("status")["pools"][0]["blocks"]
        assert 0 < num_left < 8
        assert_served(server, PROMPT, cold, num_left * 32, failed_loads=1)
        assert_served(server, PROMPT, cold, num_left * 32)
        for host in hosts:
            assert "(rank 1) keeps the engine" in Program("--directory", host)("doctor", status=1)
        far("resize", "16MiB")
        assert_served(server, PROMPT, cold, num_left * 32)
        assert_served(server, PROMPT, cold, HIT)


def map_slots(positions, context_rank):
    """With vLLM's own kernel, in Triton's interpreter, for a request whose blocks of 16 are in order."""
    import torch
    from vllm.v1.worker.gpu.block_table import _compute_slot_mappings_kernel

    size, rank, interleave = context_rank
    table = torch.arange(64, dtype=torch.int32)
    slots = torch.zeros(1, positions, dtype=torch.int64)
    request = torch.tensor([0]), torch.tensor([0, positions]), torch.arange(positions)
    group = torch.tensor([table.data_ptr()], dtype=torch.uint64), torch.tensor([64]), torch.tensor([16])
    switches = torch.tensor([True]), torch.tensor([True])
    constants = {"CP_SIZE": size, "CP_INTERLEAVE": interleave, "PAD_ID": -1, "TRITON_BLOCK_SIZE": 256}
    _compute_slot_mappings_kernel[1, 2](positions, *request, *group, *switches, slots, positions, rank, **constants)
    return slots[0].numpy()


@pytest.mark.engine
def test_the_rig_places_a_context_parallel_ranks_tokens_as_vllms_kernel_does():
    from tests.plugins.rig.forward import local_positions

    with Process() as process:
        for context_rank in [(2, 0, 1), (2, 1, 16), (4, 3, 1), (4, 2, 4)]:
            slots = process.run(map_slots, 200, context_rank)
            is_local, positions = local_positions(0, 200, context_rank)
            assert (slots >= 0).tolist() == is_local.tolist()
            assert slots[is_local].tolist() == positions.tolist()
