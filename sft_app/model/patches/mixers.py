"""Runs a hybrid's convolutions and recurrences on a whole pack, and not on one sample at a time."""

from sft_app.model.patches.base import Patch


class PackedMixers(Patch):
    name = "packed convolutions and recurrences"
    fallback = "Each mixer runs on one sample at a time, more slowly."
    is_needed_for_sharing = True

    def applies(self) -> bool:
        return any(mixer.functions for mixer in self.target.mixers.found)

    def apply(self) -> None:
        self.target.mixers.uses_packed_functions = True

    def revert(self) -> None:
        self.target.mixers.uses_packed_functions = False


class MixerKernels(Patch):
    name = "boundaries in the mixers' kernels"
    fallback = "The mixers' functions get the samples apart, more slowly."
    requires = PackedMixers
    mixes_rounding_of_samples = True  # a scan's kernel sums its decay across samples

    def applies(self) -> bool:
        return bool(self.target.mixers.kernels)

    def apply(self) -> None:
        self.target.mixers.uses_kernels = True

    def revert(self) -> None:
        self.target.mixers.uses_kernels = False
