"""Turning the cache on changes no answer and no refusal, in any of vLLM's ways of serving."""

import base64
import functools
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from tests.engine.answers import ROUNDING, random_prompt
from tests.engine.models import HIDDEN_SIZE, IMAGE_TOKENS, make_qwen2_vl, spare_qwen2_vl_torchvision
from tests.engine.rig import Engine, Server, StatusError

B = 32
PROMPT_TOKENS = 200
HIT = PROMPT_TOKENS // B * B
NUM_SAMPLES = 3
WITHOUT_THE_CACHE = "This engine serves without the cache, because "


@dataclass(frozen=True)
class Reply:
    """What a client gets. `exact` holds tokens or a shape, and `numbers` log-probabilities or a vector."""

    exact: object = None
    numbers: list[float] = field(default_factory=list)
    refusal: str | None = None


def in_engine(ask):
    """FetchLimiter a function of vLLM's `LLM` into a function of an `Engine`."""
    return lambda engine, *args, **kwargs: engine.call(ask, *args, **kwargs)


def tokens_prompt(seed, length=PROMPT_TOKENS):
    """Requests with different seeds share no block, so they can use one pool."""
    return {"prompt_token_ids": random_prompt(length, seed)}


def chosen_logprobs(tokens, steps):
    return [step[token].logprob for token, step in zip(tokens, steps, strict=True)]


@in_engine
def generate(llm, prompt_seed, length=PROMPT_TOKENS, **sampling):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    parameters = SamplingParams(**{"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True, **sampling})
    try:
        (output,) = llm.generate(tokens_prompt(prompt_seed, length), parameters, use_tqdm=False)
    except VLLMValidationError as error:
        return Reply(refusal=str(error))
    logprobs = []
    if parameters.prompt_logprobs is not None:
        logprobs += chosen_logprobs(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
    for sample in output.outputs:
        logprobs += chosen_logprobs(sample.token_ids, sample.logprobs)
    return Reply([list(sample.token_ids) for sample in output.outputs], logprobs)


@in_engine
def search_beams(llm, seed):
    from vllm.sampling_params import BeamSearchParams

    parameters = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    (output,) = llm.beam_search([tokens_prompt(seed)], parameters)
    return Reply([beam.tokens for beam in output.sequences], [beam.cum_logprob for beam in output.sequences])


@in_engine
def encode(llm, seed, task):
    (output,) = llm.encode(tokens_prompt(seed), pooling_task=task, use_tqdm=False)
    vectors = output.outputs.data
    return Reply(tuple(vectors.shape), vectors.flatten().tolist())


def chat(server, seed, make_part=None, **fields):
    """Sends PROMPT_TOKENS tokens, counting an image if there is one, and the marks around that image."""
    num_letters = PROMPT_TOKENS - len("user: \nassistant: ")
    parts = []
    if make_part:
        parts.append(make_part())
        num_letters -= IMAGE_TOKENS
    parts.append({"type": "text", "text": chr(ord("a") + seed) * num_letters})
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    try:
        response = server.post("/v1/chat/completions", {**body, "logprobs": True, "return_token_ids": True, **fields})
    except StatusError as error:
        return Reply(error.status, refusal=json.loads(error.body)["error"]["message"])
    (choice,) = response["choices"]
    return Reply(choice["token_ids"], [step["logprob"] for step in choice["logprobs"]["content"]])


def as_base64(write):
    file = io.BytesIO()
    write(file)
    return base64.b64encode(file.getvalue()).decode()


def picture():
    from PIL import Image

    image = Image.radial_gradient("L")
    encoded = as_base64(lambda file: image.save(file, "PNG"))
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def embeddings(fields=("image_embeds", "image_grid_thw")):
    import torch

    patches_on_a_side = 2 * int(IMAGE_TOKENS**0.5)
    tensors = {
        "image_embeds": torch.randn(IMAGE_TOKENS, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([1, patches_on_a_side, patches_on_a_side]),
    }
    encoded = {name: as_base64(functools.partial(torch.save, tensors[name])) for name in fields}
    return {"type": "image_embeds", "image_embeds": encoded}


def grid_alone():
    return embeddings(["image_grid_thw"])


@dataclass(frozen=True)
class Request:
    """`ask(engine, seed, **arguments)` returns a Reply. A warm pool supplies exactly `hit_tokens` for it."""

    ask: Callable
    hit_tokens: int = 0
    arguments: dict = field(default_factory=dict)
    is_refused: bool = False


@dataclass(frozen=True, eq=False)
class Service:
    """A model, how vLLM runs it, and what clients ask of it. Cases with one service share its replies without us."""

    model: str
    requests: dict[str, Request]
    options: dict = field(default_factory=dict)
    over_http: bool = False


@dataclass(frozen=True)
class Turn:
    """The engine with this role gets every request, while its own cache is empty."""

    role: str
    hits: bool


TWICE = (Turn("kv_both", hits=False), Turn("kv_both", hits=True))
EACH_ROLE = (
    Turn("kv_consumer", hits=False),
    Turn("kv_consumer", hits=False),  # A consumer saves nothing.
    Turn("kv_producer", hits=False),
    Turn("kv_producer", hits=False),  # A producer loads nothing.
    Turn("kv_consumer", hits=True),
    Turn("kv_both", hits=True),
)


@dataclass(frozen=True)
class Case:
    """`is_unsafe` says that vLLM turns its own prefix caching off. Only engines with the connector get `options`."""

    service: Service
    turns: tuple[Turn, ...] = TWICE
    options: dict = field(default_factory=dict)
    is_unsafe: bool = False


def pooling_service(task, hit_tokens=0, model="llama", **pooler):
    options = {"runner": "pooling", "pooler_config": {"task": task, **pooler}}
    return Service(model, {task: Request(encode, hit_tokens, {"task": task})}, options)


GENERATION = Service(
    "llama",
    {
        "too long": Request(generate, arguments={"length": 4000}, is_refused=True),
        "greedy": Request(generate, HIT),
        # Every token of the prompt must be computed, so vLLM lets this request read no cache.
        "prompt log-probabilities": Request(generate, 0, {"prompt_logprobs": 0}),
        # The samples arrive together, and share one load.
        "n > 1": Request(generate, HIT, {"n": NUM_SAMPLES, "temperature": 1, "seed": 7}),
        # After the first token, the beams find the prompt in vLLM's own cache.
        "beam search": Request(search_beams, HIT),
    },
)
GREEDY = Service("llama", {"greedy": Request(generate, HIT)})
# The refusals come first, so the answers after them show that the server is still alive.
MULTIMODAL = Service(
    "qwen2_vl",
    {
        "a grid alone": Request(chat, arguments={"make_part": grid_alone}, is_refused=True),
        "embeddings": Request(chat, arguments={"make_part": embeddings}, is_refused=True),
        "text": Request(chat, HIT),
        # vLLM takes these in place of the rendered chat only beside a connector that needs them.
        "token ids": Request(chat, HIT, {"kv_transfer_params": {"prompt_token_ids": [7, 8, 9]}}),
        # vLLM would shift the prompt's positions by this, beside any connector that loads.
        "positions": Request(chat, HIT, {"kv_transfer_params": {"mrope_position_delta": -50}}),
        "image": Request(chat, HIT, {"make_part": picture}),
    },
    over_http=True,
)
TRUSTED_CLIENTS = Service(
    "qwen2_vl",
    {
        # The user's flag admits embeddings, but not a request that leaves them out.
        "a grid alone": Request(chat, arguments={"make_part": grid_alone}, is_refused=True),
        "embeddings": Request(chat, HIT, {"make_part": embeddings}),
    },
    {"enable_mm_embeds": True},
    over_http=True,
)
UNSAFE = {
    "mean_pooling": pooling_service("embed", seq_pooling_type="MEAN"),
    "cls_pooling": pooling_service("embed", seq_pooling_type="CLS"),
    # Seed 0 gives the first request its prompt, so the tag is in that prompt.
    "step_pooling": pooling_service("token_embed", tok_pooling_type="STEP", step_tag_id=random_prompt(1)[0]),
    "encoder": pooling_service("embed", model="bert"),
    "mla": Service("deepseek_v2", {"greedy": Request(generate)}),
}
NO_PREFIX_CACHING = {"enable_prefix_caching": False}
CASES = {
    "generation": Case(GENERATION),
    "generation-each_role": Case(GENERATION, EACH_ROLE),
    "generation-no_prefix_caching": Case(GREEDY, options=NO_PREFIX_CACHING),
    "last_pooling": Case(pooling_service("embed", HIT, seq_pooling_type="LAST")),
    # A vector for each token needs each token computed, so vLLM lets this request read no cache.
    "all_pooling": Case(pooling_service("token_embed", 0, tok_pooling_type="ALL")),
    "classification": Case(pooling_service("classify", HIT, model="classifier")),
    "multimodal-each_role": Case(MULTIMODAL, EACH_ROLE),
    "multimodal-enable_mm_embeds": Case(TRUSTED_CLIENTS),
}
for kind, unsafe in UNSAFE.items():
    CASES[kind] = Case(unsafe, is_unsafe=True)
    # The user's flag hides vLLM's own verdict.
    CASES[f"{kind}-no_prefix_caching"] = Case(unsafe, options=NO_PREFIX_CACHING, is_unsafe=True)


@pytest.fixture(scope="module")
def arguments_of(tiny_model, tmp_path_factory):
    """Returns the keyword arguments that start a service. Each model is made once, when a case first needs it."""
    makers = {
        "llama": lambda: tiny_model("llama"),
        "classifier": lambda: tiny_model("llama", auto_class="AutoModelForSequenceClassification", num_labels=8),
        "bert": lambda: tiny_model("bert", auto_class="AutoModel"),
        "deepseek_v2": lambda: tiny_model("deepseek_v2"),
        "qwen2_vl": functools.cache(lambda: make_qwen2_vl(tmp_path_factory.mktemp("qwen2_vl"))),
    }

    def arguments(service):
        found = {"model": makers[service.model](), "max_model_len": 512, **service.options}
        if service.model == "qwen2_vl":
            found["prepare"] = spare_qwen2_vl_torchvision
        if service.over_http:
            found["env"] = {"VLLM_SERVER_DEV_MODE": 1}
        return found

    return arguments


@pytest.fixture(scope="module")
def replies_without_us(arguments_of):
    """Returns a service's replies by the request's name, from one engine that has no connector."""

    @functools.cache
    def ask(service):
        start = Server if service.over_http else Engine
        with start(**arguments_of(service)) as engine:
            return {name: send(engine, service, name) for name in service.requests}

    return ask


def send(engine, service, name):
    request = service.requests[name]
    seed = list(service.requests).index(name)
    return request.ask(engine, seed, **request.arguments)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_cache_changes_no_reply(case, arguments_of, replies_without_us, start_engine, start_server, pool_name):
    service = case.service
    expected = replies_without_us(service)
    for name, request in service.requests.items():
        assert bool(expected[name].refusal) == request.is_refused, f"{name}: {expected[name]}"
        if request.is_refused and service.over_http:
            assert expected[name].exact == 400

    start = start_server if service.over_http else start_engine
    settings = {"pool": pool_name, "capacity": "32MiB"}
    engines = {}
    for number, turn in enumerate(case.turns):
        if turn.role not in engines:
            engines[turn.role] = start(connector=settings, kv_role=turn.role, **arguments_of(service), **case.options)
        engine = engines[turn.role]
        engine.reset_prefix_cache()
        for name, request in service.requests.items():
            before = engine.counts()
            reply = send(engine, service, name)
            where = f"{name}, in turn {number} as {turn.role}"
            assert reply.refusal == expected[name].refusal, where
            assert reply.exact == expected[name].exact, where
            assert reply.numbers == pytest.approx(expected[name].numbers, abs=ROUNDING["float32"]), where
            added = engine.counts() - before
            assert added["hit_tokens"] == (request.hit_tokens if turn.hits else 0), where
            assert added["failed_loads"] == 0, where

    for engine in engines.values():
        warnings = engine.messages("WARNING")
        assert engine.messages("ERROR") == []
        if case.is_unsafe:
            assert len(warnings) == 1, warnings
            assert warnings[0].startswith(WITHOUT_THE_CACHE)
            assert engine.counts()["saved_blocks"] == 0
        else:
            assert warnings == []
