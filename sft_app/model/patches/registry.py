"""Every patch, in the order in which the check tries them."""

from sft_app.model.patches.base import Patch
from sft_app.model.patches.experts import GroupedExperts
from sft_app.model.patches.float8 import Float8Products
from sft_app.model.patches.layers import HalfRotary, InPlaceEmbeddings, LeanMlps, LeanNorms, ReusedCasts
from sft_app.model.patches.less_work import HoldPrefixes, LastLayerAtTargets, PrefixesInPlace, SkipTails
from sft_app.model.patches.mixers import MixerKernels, PackedMixers
from sft_app.model.patches.tower import HalfTower, TowerAttention

PATCHES: list[type[Patch]] = [
    PackedMixers,
    MixerKernels,
    GroupedExperts,
    LeanNorms,
    LeanMlps,
    ReusedCasts,
    HalfRotary,
    InPlaceEmbeddings,
    HalfTower,
    TowerAttention,
    PrefixesInPlace,
    HoldPrefixes,
    SkipTails,
    LastLayerAtTargets,
    Float8Products,
]
