import pytest
import torch
from torch import nn

import exportkit as ek
from tests.passes.freezing import held, ops, passed
from tests.support.programs import assert_sound, module_of

X = torch.linspace(-1, 2, 3)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


@pytest.mark.parametrize("decompose", [False, True])
def test_a_mutated_buffer_is_not_folded(decompose):
    def forward(self, a):
        self.n.add_(1)
        return a + self.n * 10

    model = module_of(forward, n=nn.Buffer(torch.zeros(())))
    program = torch.export.export(model, (torch.zeros(()),))
    folded = ek.fold_constants(program.run_decompositions() if decompose else program)
    assert_sound(folded)
    module = folded.module()
    assert [module(torch.zeros(())).item() for _ in range(3)] == [10, 20, 30]
    assert model.n == 0


def test_weights_that_only_folded_ops_used_are_dropped():
    def forward(self, x):
        return x * self.a.exp().sum(0) + self.b + self.table[1]

    model = module_of(forward, a=weight(2, 3), b=weight(3), table=weight(50, 3))
    folded = passed(ek.fold_constants, model, X)
    assert ops(folded) == {"mul": 1, "add": 2}
    assert list(held(folded)) == ["b", "folded_sum_1", "folded_select"]
    assert folded.state_dict["b"] is model.b
    assert folded.constants["folded_select"].untyped_storage().nbytes() == 12


def test_outputs_and_tensors_that_are_written_are_made_anew():
    def forward(self, x):
        total = torch.arange(3).cos()
        total.add_(x)
        return total * 2, self.w.exp().sin()[:2]

    folded = passed(ek.fold_constants, module_of(forward, w=weight(3)), X)
    assert ops(folded) == {"cos": 1, "add_": 1, "mul": 1, "sin": 1, "slice": 1}


def test_a_constant_that_is_built_in_place_is_folded():
    def forward(self, x):
        return x + torch.ones(3, 3).triu_(1).mul_(-4)

    assert ops(passed(ek.fold_constants, module_of(forward), X)) == {"add": 1}


def test_growth_is_limited_and_broadcasts_are_not_stored():
    def forward(self, x):
        return (x * torch.ones(30_000, 3)).sum(), x + self.w.exp().expand(4, 3)

    model = module_of(forward, w=weight(3))
    folded = passed(ek.fold_constants, model, X)
    assert [tuple(value.shape) for value in held(folded).values()] == [(3,)]
    assert "ones" not in ops(ek.fold_constants(folded, max_growth=360_000))
    assert "ones" not in ops(ek.fold_constants(folded, max_growth=torch.tensor(360_000)))
    with pytest.raises(ValueError, match="number of bytes"):
        ek.fold_constants(folded, max_growth=-1)


def test_quantized_weights_stay_quantized():
    def forward(self, x):
        rounded = (self.w * 10).to(torch.int8)
        return x @ (self.q.t().float() * self.scale) + rounded * 0.1

    q = nn.Buffer(torch.randint(-9, 9, (3, 3), dtype=torch.int8))
    model = module_of(forward, q=q, w=weight(3), scale=weight(1))
    dtypes = [value.dtype for value in passed(ek.fold_constants, model, X).constants.values()]
    assert dtypes == [torch.int8, torch.int8]


def test_as_strided_sees_the_storage_that_it_saw():
    def forward(self, x):
        return x + self.w[2:].as_strided(x.shape, (1,), 0)

    dynamic = [{0: torch.export.Dim("n", max=4)}]
    folded = passed(ek.fold_constants, module_of(forward, w=weight(8)), X, dynamic_shapes=dynamic)
    assert list(held(folded)) == ["w"]


def test_branches_are_folded_and_one_that_would_fail_is_left():
    def forward(self, x):
        def broken(x):
            return x + self.w[self.far]

        return torch.cond(x.sum() > 0, lambda x: x * self.w.exp(), broken, (x,))

    model = module_of(forward, w=weight(3), far=nn.Buffer(torch.tensor([7])))
    folded = passed(ek.fold_constants, model, X)
    assert "exp" not in ops(folded)
    with pytest.raises(IndexError):
        folded.module()(-X)


def test_loops_fold_what_they_do_not_carry():
    def forward(self, x):
        def body(count, value):
            return count + 1, value * self.w.sigmoid()

        return torch.while_loop(lambda count, _: count < 3, body, (torch.tensor(0), x))[1]

    folded = passed(ek.freeze, module_of(forward, w=weight(3)), X)
    assert "sigmoid" not in ops(folded)
    assert "w" not in held(folded)


def test_autocast_in_the_program_is_kept_and_autocast_around_the_pass_is_ignored():
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = x * (self.w @ self.w)
        return low, x * (self.w @ self.w.t())

    def apply(program):
        with torch.autocast("cpu"), torch.inference_mode():
            return ek.fold_constants(program)

    folded = passed(apply, module_of(forward, w=weight(3, 3)), X)
    assert ops(folded)["matmul"] == 1
    assert not any(value.is_inference() for value in held(folded).values())


def test_a_model_is_refused():
    with pytest.raises(TypeError, match="export the model first"):
        ek.fold_constants(nn.Linear(1, 1))


def test_a_slice_keeps_its_storage_for_an_as_strided_inside_a_block():
    def forward(self, x):
        tail = self.table.exp()[2:]
        with torch.no_grad():
            return tail.as_strided((3,), (1,), 0) * x

    model, x = module_of(forward, table=torch.arange(6.0)), torch.ones(3)
    folded = ek.fold_constants(torch.export.export(model, (x,)))
    torch.testing.assert_close(folded.module()(x), model(x))
