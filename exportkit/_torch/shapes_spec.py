"""The form of `dynamic_shapes` that torch gained after 2.13."""


def is_shapes_spec(dynamic_shapes: object) -> bool:
    """Whether this is a `ShapesSpec` or a `ParamsSpec`, which torch reads and checks itself."""
    modules = (cls.__module__ for cls in type(dynamic_shapes).__mro__)
    return "torch.fx.experimental.dynamic_spec" in modules
