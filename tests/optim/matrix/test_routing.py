"""Which parameters of real models take the matrix rule, and which take AdamW."""

import re

import pytest
import torch
from torch import nn

from talweg import optim
from tests.helpers import make_parameters, run_steps
from tests.optim.matrix.reference import (
    POLAR_EXPRESS,
    make_language_model,
    parametrize_matrix_classes,
    run_muon_formula,
)

DECODER = {
    "vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
LLAMA_MATRICES = r"\w+_proj\.weight"


def create_transformer(class_name, **options):
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    return model_class(model_class.config_class(**options))


def assert_routes(model, matrix_pattern, **reason_patterns):
    """Assert that Muon takes exactly the names that end in `matrix_pattern`, and check AdamW's reasons."""
    optimizer = optim.Muon(model)
    routes = {route.name: route for route in optimizer.plan().routes}
    assert routes.keys() == dict(model.named_parameters()).keys()
    names = {param: name for name, param in model.named_parameters()}
    expected = {name for name in routes if re.search(f"({matrix_pattern})$", name)}
    assert expected
    assert {
        names[param] for group in optimizer.param_groups if group["use_muon"] for param in group["params"]
    } == expected
    assert {name for name, route in routes.items() if route.rule == "muon"} == expected
    for reason, pattern in reason_patterns.items():
        (actual_reason,) = {route.reason for name, route in routes.items() if re.search(pattern, name)}
        assert reason in actual_reason
    for group in optimizer.param_groups:
        assert group["weight_decay"] == 0 or all(param.ndim > 1 for param in group["params"])


@pytest.mark.parametrize("is_tied", [False, True])
def test_llama(is_tied):
    model = create_transformer("LlamaForCausalLM", tie_word_embeddings=is_tied, **DECODER)
    assert_routes(model, LLAMA_MATRICES, embedding="embed_tokens", **({} if is_tied else {"head": "lm_head"}))


def test_decoder_without_head():
    assert_routes(create_transformer("LlamaModel", **DECODER), LLAMA_MATRICES)


def test_gpt2():
    options = {
        "vocab_size": 50,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    assert_routes(create_transformer("GPT2LMHeadModel", **options), r"\.c_\w+\.weight", embedding="wte|wpe")


@pytest.mark.parametrize(
    ("class_name", "head_name"),
    [
        ("BertForSequenceClassification", "classifier"),
        ("RobertaForSequenceClassification", "classifier.out_proj"),
        ("BertForQuestionAnswering", "qa_outputs"),
    ],
)
def test_classifier(class_name, head_name):
    model = create_transformer(class_name, **DECODER)
    assert_routes(
        model, r"(query|key|value|dense)\.weight", head=f"{head_name}.weight", embedding="_embeddings"
    )


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_mixture_of_experts(class_name):
    model = create_transformer(class_name, num_local_experts=3, num_experts_per_tok=2, head_dim=8, **DECODER)
    pattern = LLAMA_MATRICES + r"|experts\.\w+_proj|(gate|router)\.weight"
    assert_routes(model, pattern, expert=r"experts\.\w+_proj$", head="lm_head")

    experts = model.double().model.layers[0].mlp.experts.down_proj
    experts.grad = torch.randn_like(experts)
    expected = run_muon_formula(experts, [experts.grad], 0.1, 0.2 * 24**0.5, POLAR_EXPRESS)
    optim.Muon(model, lr=0.1).step()
    torch.testing.assert_close(experts.detach(), expected)


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "embed_tokens"], task_type="SEQ_CLS")
    model = peft.get_peft_model(create_transformer("LlamaForSequenceClassification", **DECODER), config)
    pattern = r"_proj(\.base_layer|\.lora_[AB]\.default)?\.weight"
    assert_routes(model, pattern, embedding="embed_tokens", head="score")


def test_vision_transformer():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(img_size=8, patch_size=4, embed_dim=16, depth=2, num_heads=2)
    assert_routes(
        model,
        r"(qkv|attn\.proj|fc\d)\.weight",
        embedding="cls_token|pos_embed|patch_embed.*weight",
        head="head.weight",
    )


def test_convnet():
    model = pytest.importorskip("timm").models.ConvNeXt(
        depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=3
    )
    assert_routes(
        model, r"(stem\.0|downsample\.1|fc\d)\.weight", depthwise="conv_dw.weight", head="head.fc.weight"
    )


def test_torch_transformer_without_head():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)
    assert_routes(model, r"proj.weight|linear\d\.weight")


def test_last_layer_is_the_head_unless_another_has_that_name():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    assert_routes(layers, r"[01]\.weight", head="2.weight")
    assert_routes(
        nn.ModuleDict({"head": nn.Linear(4, 2), "layers": layers}), r"\d\.weight", head="head.weight"
    )


def test_module_changes_only_the_defaults_that_were_not_passed():
    defaults = optim.Muon(make_language_model()).defaults
    assert (defaults["ns_coefficients"], defaults["adjust_lr_fn"]) == ("polar_express", "match_rms_adamw")
    options = {"ns_coefficients": (3.4445, -4.775, 2.0315), "adjust_lr_fn": "original"}
    assert optim.Muon(make_language_model(), **options).defaults.items() >= options.items()


@parametrize_matrix_classes
def test_groups_are_split_by_the_module_unless_they_set_use_muon(cls):
    model = make_language_model()
    groups = [{"params": model[:2].parameters(), "lr": 0.5}, {"params": [model[3].weight], "use_muon": False}]
    optimizer = cls(groups, module=model)
    assert [group["lr"] == 0.5 for group in optimizer.param_groups] == [True, True, True, False]
    assert [(route.name, route.rule, route.reason) for route in optimizer.plan().routes] == [
        ("0.weight", "adamw", "embedding"),
        ("1.weight", cls.__name__.lower(), "hidden matrix"),
        ("1.bias", "adamw", "vector"),
        ("3.weight", "adamw", "its group has use_muon=False"),
    ]
    assert "adamw: 1 tensor, 88 elements (embedding)\n    0.weight" in optimizer.plan()


def test_soap_keeps_no_state_for_sides_beyond_max_precondition_dim():
    params = make_parameters((9,), (3, 9), (9, 3), (9, 9), (3, 2, 2))
    optimizer = run_steps(optim.SOAP(params, max_precondition_dim=8), 2)
    sides = [[key for key in ("left", "right") if key in optimizer.state[param]] for param in params]
    assert sides == [[], ["left"], ["right"], [], ["left", "right"]]
