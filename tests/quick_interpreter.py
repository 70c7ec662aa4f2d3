"""Spares Triton's interpreter bookkeeping that changes no result, and takes half of its time.

The notebooks, and the tests that start a process, still run it as users have it.
"""

from functools import cached_property

import triton
from triton.language import core
from triton.runtime import interpreter


def speed_up():
    if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
        _patch_the_language_once_a_launch()
        _type_tuples_on_demand()
        _remember_block_types()
        _remember_numpy_types()


def _patch_the_language_once_a_launch():
    """Triton does it again at each call of a jit function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in patched:
            patched[module] = patch(function)
        return patched[module]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _type_tuples_on_demand():
    """The shape of every value is a tuple, whose type nothing reads."""
    typed = core.tuple.__init__

    def untyped(self, args, type=None):
        if type is None:
            self.values = list(args)
        else:
            typed(self, args, type)

    core.tuple.__init__ = untyped
    core.tuple.type = cached_property(lambda self: core._type_for_tuple_values(self.values))
    core.tuple.type.__set_name__(core.tuple, "type")


def _remember_block_types():
    """Each is validated the first time."""
    build, known = core.block_type.__init__, {}

    def remembered(self, element_ty, shape):
        sizes = [getattr(size, "value", size) for size in shape]
        if (key := (element_ty.name, *sizes, *map(type, sizes))) not in known:
            build(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key], element_ty=element_ty)

    core.block_type.__init__ = remembered


def _remember_numpy_types():
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(kind):
        if (name := kind.scalar.name) not in known:
            known[name] = look_up(kind)
        return known[name]

    interpreter._get_np_dtype = remembered
