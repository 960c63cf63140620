import csv
import gzip
import io
import json

import pytest

from mooncake_conn.cli.inputs import MAX_TOKENS_BYTES, read_prompts
from mooncake_conn.cli.output import CommandError
from mooncake_conn.cli.traces import read_trace

IDS = [101, 2023, 7]
FIRST, SECOND = '{"input_length": 1100, "hash_ids": [0, 1, 2]}', '{"input_length": 1536, "hash_ids": [0, 1, 3]}'
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3029533\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        "101 2023 7",
        "101;2023;7;\r\n\r\n",
        "101,\n2023, 7",
        "101.0\r2023.0\r7.0e+00",
        "\ufeff[101,\n 2023, 7,]",
        "[101, 2023, 7]".encode("utf-16"),
        "tensor([[ 101, 2023,\n 7]], device='cuda:0')",
        "[ 101 2023\n 7]",
        "// A prompt\n[101, 2023, 7]",
        "My prompt,\nSaved on 2025-01-02,\n,\ntoken,token_id\na,101\nb,2023\nc,7",
        '{"input_ids": [[101, 2023, 7]], "attention_mask": [[1, 1, 1]], "tokens": ["a", "b", "c"]}',
        '{"note": "café", "prompt": [101, 2023, 7]}'.encode("cp1252"),
        "token_id\n101\n2023\n7\n",
        'sep=;\ntoken;Token ID\n";";101\n5;2023\nb;7\n',
        "#\tSaved today\n#,token_id\n1,101\n2,2023\n3,7",
        '# Saved today\ntoken,token_id\na,101\n# So far, "good\n\n,\nb,2023\n//end\nc,7',
        "token_id,token\n101,#\n#5,left out\n2023,//\n7,b",
        "token,token_id\n```,101\nsep=,2023\n#,7",
    ],
)
def test_tokens_are_read_as_people_save_them(saved, content):
    assert read_prompts([saved(content)]) == [IDS]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "tokens",
    [["a", "#", "//", "b"], ["##ing", " #", "#include", "# ", "```", "\n", "\n\n#", ",\n", "\r\n", '"', ";", " ", ""]],
)
def test_every_row_of_a_csv_is_a_token(saved, tokens, delimiter):
    rows = [(token, token_id) for token_id, token in enumerate(tokens)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("token", "token_id"), *rows])
    assert read_prompts([saved(text.getvalue())]) == [list(range(len(tokens)))]


@pytest.mark.parametrize("words", [["101", "2023", "7"], ["101,2023,7"], ["[101,", "2023,", "7]"]])
def test_tokens_can_be_typed(words):
    assert read_prompts(words) == [IDS]


@pytest.mark.parametrize("content", ["[1, 2]\n\n[3]\n", "[[1, 2], [3]]", '{"tokens": [1, 2]}\r\n{"tokens": [3]}'])
def test_several_prompts_stay_apart(saved, content):
    assert read_prompts([saved(content)]) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "is empty"),
        ("[]", "no token ids"),
        ("1 2\n3 4", "line 1: .*one prompt or many"),
        ("1,234 5,678", "line 1: .*thousands"),
        ("1,,3", "line 1: an id is missing"),
        ("1\n#N/A\n3", "line 2: '#N/A' is not a token id"),
        ("# Ids\n1\n\n-3", "line 4: '-3' is not a token id"),
        ("[1,\n2.5]", "line 2: '2.5' is not a token id"),
        ("token_id\n1\n2,023", "line 3: .*does not fit"),
        ("token,token_id\na,1\n#,\nb,3", "line 3: '' is not a token id"),
        ("token_id\ttoken\n1\ta\n\t#", "line 3: '' is not a token id"),
        ("token,token_id\na,1\n# b,2", "line 3: .*a comment or a row"),
        ('token,token_id\n",1\na,2\n",3', "line 2: a quote opens here"),
        ('token_id,token\n1,"\n2,a\n', "line 2: a quote opens here"),
        ('token,token_id\n"\n",1\na,x', "line 4: 'x' is not a token id"),
        ("My prompt\n1\n2", "line 1: 'My prompt' has neither .* title"),
        ("input_ids,token_ids\n1,2", "line 1: several columns"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        ('{"tokens": [1, true]}', "True is not a token id"),
        ('{"prompt": "Hello"}', "expected a list of token ids"),
        ('{"prompt_token_ids": [1], "token_ids": [2]}', "hold different tokens"),
        ("[1]\n[2, ", "line 2: .*broken"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(gzip.compress(b"1 2 3"), "not text", id="gzip"),
    ],
)
def test_broken_or_ambiguous_tokens_are_refused_with_the_cause(saved, content, cause):
    with pytest.raises(CommandError, match=cause):
        read_prompts([saved(content)])


def test_an_oversized_file_or_an_endless_stream_is_refused(saved):
    path = saved("1")
    with open(path, "r+b") as file:
        file.truncate(MAX_TOKENS_BYTES + 1)
    for source in (path, "/dev/zero"):
        with pytest.raises(CommandError, match="larger than the limit of 16 MiB"):
            read_prompts([source])


@pytest.mark.parametrize(
    "content",
    [
        f"{FIRST}\n{SECOND}",
        f"# Monday\n{FIRST}\n// Tuesday\n{SECOND}",
        f"\ufeff{FIRST}\n\ufeff{SECOND}",
        f'{{"requests": [{FIRST}, {SECOND}]}}',
        f"\ufeff{FIRST}\r\n\r\n{SECOND}\r\n",
        json.dumps([json.loads(FIRST), json.loads(SECOND)], indent=2),
        '{"hash_ids": [0, 1], "user": "a"}\n{"hash_ids": ["0", 1.0, "x"], "input_length": "1536"}',
    ],
)
def test_a_trace_keeps_full_blocks_and_their_shared_prefix(saved, content):
    first, second = (keys.tolist() for keys in read_trace(saved(content), 512).requests)
    assert len(set(second)) == 3 and first == second[:2]


@pytest.mark.parametrize(
    ("scope", "num_distinct"), [({}, 6), ({"hash_id_scope": "local"}, 2), ({"hash_id_scope": "global"}, 1)]
)
def test_the_ids_of_a_conversation_hold_only_in_their_scope(saved, scope, num_distinct):
    request = {"in": 70, "hash_ids": [1]}
    subagent = {"type": "subagent", "requests": [request, request]}
    conversation = json.dumps({"block_size": 64, "requests": [request, subagent, subagent, request]} | scope)
    trace = read_trace(saved(f"{conversation}\n{conversation}"), 512)
    keys = [keys.item() for keys in trace.requests]
    assert (trace.block_size, len(keys), len(set(keys))) == (64, 12, num_distinct)
    assert keys[0] == keys[5] and keys[1] == keys[2]


def test_an_equal_id_after_another_prefix_is_another_block(saved):
    first, second = read_trace(saved('{"hash_ids": [1, 5]}\n{"hash_ids": [2, 5]}'), 512).requests
    assert first[1] != second[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{FIRST}\n\n{SECOND[:-3]}", "line 3: .*broken"),
        (f"[{FIRST},\n{SECOND},", "never closed"),
        (f'{FIRST}\n{{"prompt": "Hello"}}', "line 2: expected a request"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (
            '{"block_size": 64, "requests": [{"requests": [{"in": 9, "hash_ids": [1, 2]}]}]}',
            "request 1.1, .*block_size",
        ),
        ('{"block_size": 64, "requests": []}\n{"block_size": 16, "requests": []}', "line 2: .*16 and 64 .*mixed"),
        ('{"block_size": 0, "requests": [{"in": 1, "hash_ids": [1]}]}', "block_size is 0"),
        ('{"hash_id_scope": "user", "requests": []}', "'user' is not a hash_id_scope"),
        pytest.param('{"requests": [' * 20 + "]}" * 20, "nested more than", id="deep"),
        ('{"hash_ids": [0, null]}', "None is not a hash id"),
        ('{"input_length": 48, "hash_ids": [0, 1, 2]}', "--block-size"),
        ('{"input_length": 48, "hash_ids": [0]}', "no request has a full block"),
    ],
)
def test_a_broken_trace_is_refused_with_the_line(saved, content, cause):
    with pytest.raises(CommandError, match=cause):
        read_trace(saved(content), 512)
