"""The passes and the debugging tools on models that are on a GPU."""

import pytest
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer

import exportkit as ek
from tests.gpu.support import GPU, needs_gpu, on_gpu
from tests.support.models import build
from tests.support.programs import assert_same, assert_sound, module_of

pytestmark = needs_gpu

CLOSE = {"rtol": 2e-2, "atol": 2e-2}  # cuDNN's convolutions round to TensorFloat-32.


def exported(name, dtype=torch.float32):
    case = build(name)
    model = case.model.to(GPU, dtype)

    def inputs(batch, length):
        values = on_gpu(case.inputs(batch, length))
        return {key: x.to(dtype) if key == "pixel_values" else x for key, x in values.items()}

    example = inputs(2, 7)
    shapes = dict.fromkeys(example, "batch ..." if name == "resnet" else "batch seq")
    program = ek.export(model, (), example, dynamic_shapes=shapes, dims={"batch": (1, 16)})
    return model, program, inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["bert", "resnet"])
@torch.no_grad()
def test_passes_keep_a_model_s_results(name, dtype):
    model, program, inputs = exported(name, dtype)
    call = inputs(3, 9)
    for rewrite in (ek.freeze, ek.deduplicate_subgraphs):
        result = rewrite(program)
        assert_sound(result, like=program, atol=2e-2)
        assert_same(ek.checked_module(result)(**call), model(**call), **CLOSE)


@torch.no_grad()
def test_a_model_is_verified_summarized_and_cut():
    model, program, inputs = exported("bert")
    call = inputs(3, 9)
    assert ek.verify(model, program, max_seconds=10).ok
    assert ek.summarize(program, {"batch": 3, "seq": 9}).flops > 0
    parts = ek.partition(program, lambda node: "layer_norm" not in node.name)
    assert_same(parts.program.module()(**call), model(**call), **CLOSE)
    first, second = ek.split_program(program, ["encoder.layer.1"])
    assert_same(second.module()(*first.module()(**call)), model(**call), **CLOSE)


def wrong_tanh(program, _):
    for node in program.graph.nodes:
        if node.target is torch.ops.aten.tanh.default:
            node.target = torch.ops.aten.sin.default
    return program.module()


def test_a_wrong_op_is_found_and_minified():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2)).to(GPU)
    args = on_gpu((torch.randn(3, 4) * 5,))
    program, state = ek.export(model, args), torch.cuda.get_rng_state()
    assert ek.compare(program, ek.freeze(program), args).ok
    assert ek.compare(program, wrong_tanh, args).culprit.name == "tanh"
    result = ek.minify(program, ek.differs_from_eager(wrong_tanh), progress=False)
    assert "tanh" in str(result) and "linear" not in str(result)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_draft_reports_a_branch_on_data():
    model = module_of(lambda self, x: x + 1 if x.sum() > 0 else x)
    result = ek.draft_export(model, on_gpu((torch.ones(3),)))
    assert len(result.findings) == 1 and not result.ok


@torch.no_grad()
def test_a_decoder_is_exported_from_its_calls():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).to(GPU).eval()
    ek.register_class(DynamicCache), ek.register_class(DynamicLayer)
    with ek.observe(model) as seen:
        for shape in [(1, 2), (2, 4)]:
            model.generate(torch.randint(1, 50, shape, device=GPU), max_new_tokens=3)
    module, cache = ek.checked_module(seen.export()), DynamicCache(config=config)
    tokens = step = prompt = on_gpu(torch.tensor([[3, 1, 4, 1, 5]]))
    options = {"logits_to_keep": 1, "use_cache": True, "return_dict": True}
    for _ in range(4):
        positions = torch.arange(tokens.shape[1], device=GPU)[None, -step.shape[1] :]
        result = module(input_ids=step, position_ids=positions, cache=cache, **options)
        step, cache = result.logits[:, -1].argmax(-1, keepdim=True), result.cache
        tokens = torch.cat([tokens, step], 1)
    assert torch.equal(tokens, model.generate(prompt, max_new_tokens=4, do_sample=False))


def assert_the_gpu_works():
    assert torch.ones(2, device=GPU).sum().item() == 2


def test_trying_out_small_sizes_draws_no_random_numbers():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(GPU), torch.ones(1, 4, device=GPU)
    with ek.observe(model) as seen:
        model(x), model(x.repeat(3, 1))
    state = torch.cuda.get_rng_state()
    ek.export(model, (x,), dynamic_shapes="batch _"), seen.export()
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_observe_tries_a_stand_in_that_is_out_of_range():
    def forward(self, x, kinds=None):
        return x + self.table(torch.zeros_like(x[:, 0]).long() if kinds is None else kinds)

    model = module_of(forward, table=nn.Embedding(1, 4)).to(GPU)
    with ek.observe(model) as seen:
        model(*on_gpu((torch.randn(2, 4), torch.zeros(2).long())))
        model(on_gpu(torch.randn(3, 4)))
    call = on_gpu((torch.randn(5, 4), torch.zeros(5).long()))
    assert_same(ek.checked_module(seen.export())(*call), model(*call))


def test_verify_reaches_an_index_that_is_out_of_range():
    def forward(self, x):
        return self.table[torch.ones_like(x).cumsum(0).sqrt().long()]

    def result(device):
        model = module_of(forward, table=torch.arange(4.0, device=device))
        program = ek.export(model, (torch.ones(3, device=device),), dynamic_shapes="n")
        return ek.verify(model, program, max_seconds=20)

    assert result(GPU).ok == result("cpu").ok
    assert_the_gpu_works()


def test_minify_bypasses_the_op_that_keeps_an_index_in_range():
    def forward(self, ids, x):
        return x.tanh()[(ids * 100).clamp(max=2)].tanh()

    def fails(candidate, args):
        targets = [node.target for node in candidate.graph.nodes]
        return {torch.ops.aten.mul.Tensor, torch.ops.aten.index.Tensor} <= {*targets} and any(
            node.all_input_nodes[-1].op != "placeholder"
            for node in candidate.graph.nodes
            if node.target is torch.ops.aten.index.Tensor
        )

    program = ek.export(module_of(forward), on_gpu((torch.arange(3), torch.randn(3))))
    assert "clamp" in str(ek.minify(program, fails, progress=False))
    assert_the_gpu_works()
