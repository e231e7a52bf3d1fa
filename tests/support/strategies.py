"""Schemes for property tests."""

from hypothesis import settings
from hypothesis import strategies as st

from vllm_mixedq.schemes.elements import ELEMENTS, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@st.composite
def weight_schemes(draw):
    element = draw(st.sampled_from(list(ELEMENTS.values())))
    scale = draw(st.sampled_from(Scale))
    block = draw(st.sampled_from([1, 1, 24, 128, WHOLE])), draw(st.sampled_from([16, 32, 48, 128, WHOLE]))
    zero_point = element.is_integer and scale in (Scale.HALF, Scale.FP32) and draw(st.booleans())
    return WeightScheme(element, block, scale, zero_point, global_scale=scale is Scale.E4M3)


@st.composite
def input_schemes(draw):
    element = draw(st.sampled_from([e for e in ELEMENTS.values() if not e.is_integer or e.bits in (4, 8)]))
    group = draw(st.sampled_from([WHOLE, 16, 32, 128]))
    scale = draw(st.sampled_from([Scale.FP32, Scale.UE8M0] + [Scale.E4M3] * (group != WHOLE)))
    return ActivationScheme(
        element, group, scale, static=group == WHOLE and scale is Scale.FP32 and draw(st.booleans())
    )
