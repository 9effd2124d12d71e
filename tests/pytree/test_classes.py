"""`register_class`: every kind of class comes back as it went in, and none of its code runs."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import subprocess
import sys
import threading
import types
import typing

import attrs
import optree
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _cxx_pytree as cxx_pytree
from torch.utils import _pytree as pytree

import exportkit as ek
from tests.pytree.strategies import Access, Level, Mode, constants, exact, structural, tensors
from tests.pytree.test_register import registries
from tests.support.programs import assert_sound, module_of, reloaded
from tests.support.properties import examples

pytestmark = pytest.mark.usefixtures("weights_only")
_numbers = itertools.count()
for _kind in (Access, Level, Mode):  # No annotation of a generated class names them.
    ek.register_class(_kind)
BUILT = []
"""Gets an entry whenever the code of a generated class handles a value."""


def noted(value):
    BUILT.append(value)
    return value


def _init(self, **values):
    for name, value in values.items():
        setattr(self, name, noted(value))


def _attrs(name, names, slots):
    fields = {each: attrs.field(converter=noted, alias=each) for each in names}
    return attrs.make_class(name, fields, slots=slots, frozen=True)


def _pydantic(name, names):
    def init(self, **values):
        pydantic.BaseModel.__init__(self, **{k: v for k, v in values.items() if k[0] != "_"})
        _init(self, **{k: v for k, v in values.items() if k[0] == "_"})

    field = typing.Annotated[object, pydantic.AfterValidator(noted)]
    declared = [each for each in names if each != "x_mask"]  # That one is an extra field.
    annotations = {each: object if each[0] == "_" else field for each in declared}
    namespace = {"__annotations__": annotations, "__init__": init, "__module__": __name__}
    return type(name, (pydantic.BaseModel,), namespace | {"model_config": {"extra": "allow"}})


def _named_tuple(name, names):
    base = collections.namedtuple(name, names)

    def new(cls, **values):
        return base.__new__(cls, **{key: noted(value) for key, value in values.items()})

    return type(name, (base,), {"__new__": new, "__slots__": ()})


def _mapping(base):
    def init(self, **values):
        base.__init__(self)
        for key, value in values.items():
            if key[0] == "_":
                setattr(self, key, value)
            else:
                self[key] = value

    def set_item(self, key, value):
        base.__setitem__(self, key, noted(value))

    return lambda name, _: type(name, (base,), {"__init__": init, "__setitem__": set_item})


KINDS = {
    "plain": lambda name, _: type(name, (), {"__init__": _init}),
    "slots": lambda name, names: type(
        name, (), {"__init__": _init, "__slots__": (*names, "unset")}
    ),
    "slots and dict": lambda name, names: type(
        name, (), {"__init__": _init, "__slots__": (*names[:1], "unset", "__dict__")}
    ),
    "namespace": lambda name, _: type(name, (types.SimpleNamespace,), {"__init__": _init}),
    "dataclass": lambda name, names: dataclasses.make_dataclass(name, names, kw_only=True),
    "attrs": functools.partial(_attrs, slots=False),
    "attrs with slots": functools.partial(_attrs, slots=True),
    "pydantic": _pydantic,
    "named tuple": _named_tuple,
    "dict": _mapping(dict),
    "OrderedDict": _mapping(collections.OrderedDict),
    "UserDict": _mapping(collections.UserDict),
}


@dataclasses.dataclass
class Case:
    cls: type
    values: dict
    static: list
    ignore: list

    def step(self, name):
        is_item = issubclass(self.cls, dict | collections.UserDict) and name[0] != "_"
        return f"[{name!r}]" if is_item else f".{name}"

    def read(self, instance):
        """The fields as the class's own users would read them."""
        assert type(instance) is self.cls and not hasattr(instance, "unset")
        return exact({name: eval(f"x{self.step(name)}", {"x": instance}) for name in self.values})

    def scaled(self, factor):
        return {k: v if k in self.static else double(v, factor) for k, v in self.values.items()}

    def expected(self, factor=1):
        return exact(self.scaled(factor) | dict.fromkeys(self.ignore))


@st.composite
def cases(draw, kind):
    names = draw(st.lists(st.sampled_from(["x_mask", "größe", "mode"]), unique=True))
    names = ["x", *sorted(names, key="x_mask".__eq__)] + ["_hidden"] * (kind != "named tuple")
    cls = KINDS[kind](f"Kind{next(_numbers)}", names)
    cls.__module__ = __name__
    roles = {name: draw(st.sampled_from(["child", "static", "ignore"])) for name in names[1:]}
    static, ignore = ([x for x in roles if roles[x] == role] for role in ("static", "ignore"))
    child = tensors | structural | st.integers(2, 9) | st.lists(tensors, max_size=2)
    choices = {"child": child, "static": constants, "ignore": st.builds(threading.Lock)}
    values = {"x": draw(tensors), **{name: draw(choices[roles[name]]) for name in roles}}
    return Case(ek.register_class(cls, static=static, ignore=ignore), values, static, ignore)


@pytest.mark.parametrize("kind", KINDS)
@examples(8, split=4)
@given(data=st.data())
def test_every_pytree_gives_the_instance_back(kind, data):
    case = data.draw(cases(kind))
    instance = case.cls(**case.values)
    BUILT.clear()
    entries, structure = pytree.tree_flatten_with_path(instance)
    found = {pytree.keystr(path): id(x) for path, x in entries if torch.is_tensor(x)}
    assert found == {
        case.step(name) + pytree.keystr(path): id(x)
        for name, value in case.values.items()
        for path, x in pytree.tree_leaves_with_path(value)
        if torch.is_tensor(x)
    }
    accessors = optree.tree_accessors(instance, namespace="torch")
    assert [(each.codify(""), id(each(instance))) for each in accessors] == [
        (pytree.keystr(path), id(leaf)) for path, leaf in entries
    ]
    saved = pytree.treespec_loads(pytree.treespec_dumps(structure))
    assert saved == structure
    rebuilt = [
        saved.unflatten(leaf for _, leaf in entries),
        cxx_pytree.tree_map(lambda x: x, instance),
        optree.tree_map(lambda x: x, instance, namespace="torch"),
    ]
    assert [case.read(each) for each in rebuilt] == [case.expected()] * 3
    assert not BUILT


def double(value, factor=2):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor * factor, value)


@pytest.mark.parametrize("kind", KINDS)
@examples(2, split=len(KINDS))
@given(data=st.data(), export=st.sampled_from([ek.export, torch.export.export]))
def test_a_saved_program_takes_and_returns_an_instance(kind, data, export, tmp_path_factory):
    case = data.draw(cases(kind))
    instance, path = case.cls(**case.values), tmp_path_factory.getbasetemp() / "kind.pt2"
    setattr(sys.modules[__name__], case.cls.__name__, case.cls)
    other = case.cls(**case.scaled(2) | dict.fromkeys(case.ignore, "another"))
    BUILT.clear()
    torch.export.save(export(module_of(lambda self, value: double(value)), (instance,)), path)
    loaded = torch.export.load(path)
    assert case.read(loaded.example_inputs[0][0]) == case.expected()
    for module in (loaded.module(), ek.checked_module(loaded)):
        assert case.read(module(other)) == case.expected(4)
    contract = ek.InputContract.from_json(ek.InputContract.from_file(path).to_json())
    assert contract == ek.InputContract.from_program(loaded)
    contract.check(other)
    contract.check(*contract.sample()[0])
    contract.check(*contract.convert({"value": other})[0])
    assert not BUILT
    for name in case.values.keys() - case.ignore:
        changed = case.cls(**case.values | {name: "another value"})
        assert [each.path for each in contract.violations(changed)] == [f"value{case.step(name)}"]


@ek.register_class(ignore=["log", "request_id"])
class Request:
    def __init__(self, x, request_id=7, **more):
        self.x, self.request_id, self.log = x, request_id, logging.getLogger(__name__)
        vars(self).update(more)

    @functools.cached_property
    def doubled(self):
        return self.x * 2


@ek.register_class
class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


X = torch.arange(2.0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_ignored_field_is_passed_on_and_comes_back_as_none(strict):
    def forward(self, request):
        if not strict:
            request.log.info("request %s", f"{request.request_id:>8}")
        request.x = request.x + 1
        return request

    program = ek.export(module_of(forward), (Request(X),), strict=strict)
    assert_sound(program)
    assert ek.verify(module_of(forward), program).ok
    with ek.observe(model := module_of(forward)) as seen:
        model(Request(X))
    seen.export()
    result = ek.checked_module(program)(Request(X, request_id="other"))
    assert (result.x.tolist(), result.request_id, result.log) == ([1, 2], None, None)


@pytest.mark.parametrize(
    "use",
    [
        lambda r: r.x * r.request_id,
        lambda r: r.x if r.request_id else -r.x,
        lambda r: r.x if r.request_id == 7 else -r.x,
        lambda r: r.x if str(r.request_id) == "7" else -r.x,
        lambda r: (r.x, f"done: {r.request_id}"),
        lambda r: r.log.apply(r.x),
        lambda r: (r.x, r.request_id),
    ],
)
def test_a_model_that_uses_an_ignored_field_is_refused(use):
    with pytest.raises(ek.UnsupportedError, match=r"uses Request\.\w+, but that field is ignored"):
        ek.export(module_of(lambda self, request: use(request)), (Request(X),))


def test_an_attribute_that_the_example_lacked_is_refused_and_another_order_is_bound():
    def forward(self, request):
        return request.doubled + request.a - request.b + hasattr(request, "bias")

    program = ek.export(module_of(forward), (Request(X, a=X, b=X),))
    contract, used = ek.InputContract.from_program(program), Request(X, a=X, b=X)
    assert used.doubled is not None and not contract.violations(used)
    with pytest.raises(ek.InputError, match=r"request\.bias: unexpected field"):
        contract.bind(Request(X, a=X, b=X, bias=None))
    swapped = Request(X, b=X * 3, a=X)
    assert "another order" in contract.violations(swapped)[0].message
    (bound,), _ = contract.bind(swapped)
    assert bound.request_id == 7
    assert program.module()(bound).tolist() == forward(None, swapped).tolist()


def test_a_dict_that_is_its_own_attributes():
    def forward(self, batch):
        batch.y = batch.x + batch["x_mask"] if batch.x_mask.shape[0] != 5 else 0
        return batch

    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in "xy"]
    example = AttrDict(x=torch.ones(3), x_mask=torch.ones(3))
    program = reloaded(ek.export(module_of(forward), (example,), dynamic_shapes=[shapes]))
    result = program.module()(AttrDict(x=X, x_mask=X))
    assert result["y"] is result.y and result.y.tolist() == [0, 2]
    five = AttrDict(x=torch.ones(5), x_mask=torch.ones(5))
    assert [each.code for each in ek.InputContract.from_program(program).violations(five)] == [
        "guard"
    ]


def test_fields_picks_the_attributes():
    class Wide:
        scale = 1

        def __init__(self):
            self.x, self.lock = X, threading.Lock()

    wide = ek.register_class(Wide, fields=["x"])()
    assert vars(pytree.tree_map(lambda _: 3, wide)) == {"x": 3}
    wide.scale = 2
    with pytest.raises(ek.UnsupportedError, match=r"Wide\.scale is set on this instance"):
        pytree.tree_flatten(wide)


def test_special_attrs_and_pydantic_classes():
    @ek.register_class
    @attrs.frozen(cache_hash=True)
    class Key:
        _size: int

    @ek.register_class
    class Rows(pydantic.RootModel[list[int]]):
        _note: int = 4

    assert {Key(3): "found"}[pytree.tree_map(lambda x: x + 1, Key(2))] == "found"
    rows = pytree.tree_map(lambda x: x + 1, Rows([1]))
    assert (rows.model_dump(), rows._note) == ([2], 5)


class Scaled:
    @property
    def x(self):
        return self._x


def named(*bases, **namespace):
    return type("Bad", bases, namespace)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (named(torch.nn.Module), {}, "is a Module"),
        (named(list), {}, "is also a list"),
        (named(torch.Tensor), {}, "is also a Tensor"),
        (named(Exception), {}, "is also a.* Exception"),
        (types.SimpleNamespace, {}, "derive a class from it"),
        (Scaled, {"fields": ["x"]}, r"Scaled\.x is a property"),
        (named(__slots__=("x",)), {"fields": ["y"]}, "can have no attribute 'y'"),
        (named(__slots__=("x",)), {"ignore": ["y"]}, "ignore names 'y', but the fields .* are x"),
        (named(), {"static": "x", "ignore": "x"}, "both static and ignore"),
        (collections.namedtuple("Two", "x y"), {"fields": ["x"]}, "leaves out 'y'"),
        (Request, {}, "keep one registration"),
        (Mode, {"static": ["x"]}, "is an enum"),
    ],
)
def test_a_class_that_cannot_work_changes_no_registry(cls, options, message):
    before = registries()
    with pytest.raises(ek.RegistrationError, match=message):
        ek.register_class(cls, **options)
    assert ek.register_class(Request, ignore=("request_id", "log")) is Request
    assert registries() == before


def test_a_field_that_no_program_can_hold_is_named():
    model, lock = module_of(lambda self, request: request.x + 1), threading.Lock()
    with pytest.raises(ek.InputError, match=r"request\.lock is a lock.*ignore=\['lock'\]"):
        ek.export(model, (Request(X, lock=lock),))
    looped = Request(X)
    looped.parent = [looped]
    with pytest.raises(ek.InputError, match=r"request\.parent\[0\] is request again"):
        ek.export(model, (looped,))
    with pytest.raises(ek.UnsupportedError, match=r"output\.lock is a lock"):
        ek.export(module_of(lambda self, x: Request(x, lock=lock)), (X,))
    with pytest.raises(ek.UnsupportedError, match="attribute 'a b', which is no Python name"):
        pytree.tree_flatten(Request(X, **{"a b": X}))


FRESH = """
import json, logging, sys
import exportkit as ek

paths = [x for x in str(ek.InputContract.from_file(sys.argv[1])).split() if x.startswith('batch')]
assert "torch" not in sys.modules
import torch

logging.getLogger("torch._export.serde.serialize").addFilter(lambda record: sys.exit(record.msg))

@ek.register_class(aliases=["old_library.Batch"], ignore=["id"])
class Renamed(dict):
    pass

batch = Renamed(ids=torch.ones(3), id="other")
batch.kind = Renamed
result, label = ek.load(sys.argv[1])(batch)
print(json.dumps([paths, result["ids"].tolist(), result["id"], result.kind is Renamed, label]))
"""


@pytest.mark.long
def test_a_stored_program_opens_in_a_fresh_process(request):
    path = request.path.parent / "saved" / "format_2.pt2"
    output = subprocess.run([sys.executable, "-c", FRESH, path], stdout=subprocess.PIPE, check=True)
    assert json.loads(output.stdout) == [["batch['ids']", "batch.kind"], [2] * 3, None, True, "cat"]


def with_cached_mask(decorate):
    class Masked:
        ids: torch.Tensor

        @functools.cached_property
        def mask(self):
            return self.ids > 0

    return ek.register_class(decorate(Masked), name=f"Masked{decorate.__name__}")


def plain(cls):
    cls.__init__ = lambda self, ids: setattr(self, "ids", ids)
    return cls


@pytest.mark.parametrize("decorate", [plain, dataclasses.dataclass, attrs.define])
def test_a_cached_value_is_dropped_only_if_the_fields_give_it_again(decorate):
    cls, model = with_cached_mask(decorate), module_of(lambda self, x: x.ids + x.mask)
    computed, assigned, stale = cls(X), cls(X), cls(X)
    expected = model(computed)
    assigned.mask, stale.ids = X == 0, model(stale) - 5
    program = ek.export(model, (computed,))
    module = ek.checked_module(program)
    assert module(computed).tolist() == module(cls(X)).tolist() == expected.tolist()
    for other in (assigned, stale):
        with pytest.raises(ek.UnsupportedError, match=r"Masked\.mask is set on this instance"):
            ek.export(model, (other,))
        with pytest.raises(ek.InputError, match=r"x\.mask: unexpected field"):
            module(other)


def test_a_contract_refuses_an_instance_that_overrides_a_value_of_its_class():
    @ek.register_dataclass
    @dataclasses.dataclass
    class Gained:
        x: torch.Tensor
        y: torch.Tensor
        gain = 2

    program = ek.export(module_of(lambda self, g: g.x * g.gain + g.y), (given := Gained(X, X),))
    given.gain = 3
    assert [v.path for v in ek.InputContract.from_program(program).violations(given)] == ["g.gain"]
