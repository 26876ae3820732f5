import pytest

from controller.core.slo import BUILT_IN_OBJECTIVES
from controller.policy.summary import likely_slips, summarise

THREE = """\
version: 1
objectives:
  - {name: all, within: 10s}
  - {name: of-large, match: {model: large}, within: 2s}
  - {name: of-small, match: {model: small}, within: 1s}
models:
  - name: large
    triton: [big:8001, big2:8001]
    model: whisper_vllm
    overflow: {to: medium, match: {class: live}}
  - {name: medium, openai: http://medium/v1, aliases: whisper-1, overflow: {to: small}}
  - {name: small, embedded: openai/whisper-tiny}
"""


def with_models(*models):
    return "version: 1\nmodels:\n" + "".join(f"  - {{{model}}}\n" for model in models)


def test_check_says_what_each_model_is(read):
    assert summarise(read(THREE))[2:8] == [
        "  of-large: 95% of requests with model large within 2s",
        "  of-small: 95% of requests with model small within 1s",
        "models:",
        "  large: Triton at big:8001, big2:8001; known there as whisper_vllm; "
        "requests with class live may overflow to medium",
        "  medium: OpenAI-compatible at http://medium/v1; also called whisper-1; "
        "all requests may overflow to small",
        "  small: embedded openai/whisper-tiny",
    ]


def test_a_queue_has_the_objectives_of_the_requests_that_can_reach_it(read):
    policy = read(THREE)
    names = {it.name: [each.name for each in policy.settings(it.name).objectives] for it in policy.models}
    assert names == {
        "large": ["all", "of-large"],
        "medium": ["all", "of-large"],
        "small": ["all", "of-large", "of-small"],
    }
    assert read(with_models("name: a, triton: a:1")).settings("a").objectives is BUILT_IN_OBJECTIVES


@pytest.mark.parametrize(
    ("models", "line", "key", "cause"),
    [
        (["name: a, triton: a:1", "name: a, triton: b:1"], 4, "models[1].name", "duplicate name"),
        (["name: a, triton: a:1", "name: b, triton: b:1, aliases: a"], 4, "models[1].aliases", "duplicate"),
        (["name: large, triton: a:1, overflow: {to: larg}"], 3, "models[0].overflow.to", "mean 'large'"),
        (["name: a, triton: a:1, overflow: {to: a}"], 3, "models[0].overflow.to", "cycle: a -> a"),
        (
            [f"name: {name}, triton: a:1, overflow: {{to: {to}}}" for name, to in ("bc", "cb", "ab")],
            4,
            "models[1].overflow.to",
            "cycle: c -> b -> c",
        ),
        (["name: a, triton: a:1, overflow: {}"], 3, "models[0].overflow.to", "is required"),
        (["name: a"], 3, "models[0]", "needs one of triton, openai and embedded"),
        (["name: a, triton: a:1, openai: http://a"], 3, "models[0]", "has triton and openai"),
        (["name: a, embedded: x, model: y"], 3, "models[0].model", "cannot be used with embedded"),
        (["name: a, openai: http://a, key_variable: sk-secret"], 3, "models[0].key_variable", "in capitals"),
        (["triton: a:1"], 3, "models[0].name", "is required"),
        (["name: groß, triton: a:1"], 3, "models[0].name", "goes into a header"),
    ],
)
def test_a_mistake_is_refused_with_its_line(problems, models, line, key, cause):
    [(found_line, found_key, found_cause)] = problems(with_models(*models))
    assert (found_line, found_key) == (line, key)
    assert cause in found_cause


def test_an_objective_cannot_name_an_unknown_model(problems):
    assert problems(THREE.replace("{model: small}", "{model: smal}")) == [
        (5, "objectives[2].match.model", "unknown model 'smal'; did you mean 'small'?")
    ]


def test_an_overflow_that_can_match_nothing_is_noted(read):
    [note] = likely_slips(read(THREE.replace("class: live", "class: lve")))
    assert note.startswith("no request can overflow from large")


def test_aliases_go_to_the_first_model_unless_another_claims_them(read):
    named = read(THREE).model_named
    names = (None, "small", "gpt-transcribe", "whisper-1", "whisper-1-2025-12-15", "huge")
    assert [named(name) for name in names] == ["large", "small", "large", "medium", "medium", None]
    assert [named(name) for name in ("Small", "GPT-Transcribe")] == ["small", "large"]
    named = read(THREE.replace("aliases: whisper-1", "aliases: '*'")).model_named
    assert [named(name) for name in ("huge", "small", "whisper-1")] == ["medium", "small", "large"]


def test_observe_mode_moves_no_request(read):
    assert list(read(THREE).overflow_rules()) == ["large", "medium"]
    assert not read(THREE + "mode: observe\n").overflow_rules()
