"""The stages, and the flags that choose among them."""

import argparse
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import yaml


class UsageError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@dataclass(frozen=True)
class Stage:
    name: str
    hardware: str
    when: str
    gpus: int = 1
    builds: bool = False
    tests: dict[str, list[str]] | None = None
    command: str = "make test"
    programs: dict[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.when not in ("pre-merge", "post-merge"):
            raise UsageError(f"stage {self.name} must be pre-merge or post-merge")

    @property
    def runner(self) -> str:
        """The label of the machines that can run it."""
        return self.hardware if self.gpus == 1 else f"{self.gpus}x{self.hardware}"

    def has(self, markers: Collection[str]) -> bool:
        """Whether a test with these markers is one of its own."""
        if self.tests is None:
            return False
        wanted, unwanted = (set(self.tests.get(key, ())) for key in ("with", "without"))
        return wanted.issubset(markers) and unwanted.isdisjoint(markers)


STAGES = [
    Stage(**fields) for fields in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
]


def add_selection_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, text: str, to: argparse._ActionsContainer = parser) -> None:
        to.add_argument(name, action="store_true", help=text)

    def names(name: str, text: str) -> None:
        parser.add_argument(name, type=_names, action="extend", metavar='"A, B"', help=text)

    flag("--disable-fail-fast", "go on after a stage has failed")
    flag("--skip-test", "only build and package")
    names("--stage-list", "only these stages")
    names("--gpu-type", "only the stages on these GPUs")
    several = parser.add_mutually_exclusive_group()
    flag("--add-multi-gpu-test", "also every stage on several GPUs", several)
    flag("--only-multi-gpu-test", "only the stages on several GPUs", several)
    flag("--disable-multi-gpu-test", "no stage on several GPUs", several)
    flag("--post-merge", "also the post-merge stages")
    names("--extra-stage", "also these stages")


def is_full(flags: argparse.Namespace) -> bool:
    """Only a full run may pass or fail a commit."""
    narrowing = "skip_test stage_list gpu_type only_multi_gpu_test disable_multi_gpu_test"
    return not any(getattr(flags, name) for name in narrowing.split())


def select(flags: argparse.Namespace) -> list[Stage]:
    _check("stage", (flags.stage_list or []) + (flags.extra_stage or []), [s.name for s in STAGES])
    _check("GPU type", flags.gpu_type or [], [s.hardware for s in STAGES if s.hardware != "CPU"])
    others = [name for name in ("stage_list", "gpu_type", "extra_stage") if getattr(flags, name)]
    if flags.skip_test and (others or flags.add_multi_gpu_test or flags.only_multi_gpu_test):
        raise UsageError("--skip-test goes with no flag that chooses tests")

    def is_chosen(stage: Stage) -> bool:
        if flags.skip_test:
            return stage.builds
        if stage.name in (flags.extra_stage or ()):
            return True
        if flags.gpu_type and stage.hardware not in flags.gpu_type:
            return False
        if flags.disable_multi_gpu_test if stage.gpus > 1 else flags.only_multi_gpu_test:
            return False
        if stage.gpus > 1 and flags.add_multi_gpu_test:
            return True
        is_pre_merge = stage.when == "pre-merge"
        if flags.stage_list:
            return stage.name in flags.stage_list or (flags.post_merge and not is_pre_merge)
        # A GPU type that was asked for by name runs, whenever its stage would.
        named = flags.gpu_type and (stage.gpus == 1 or flags.only_multi_gpu_test)
        return bool(is_pre_merge or flags.post_merge or named)

    if not (chosen := list(filter(is_chosen, STAGES))):
        raise UsageError("these flags choose no stage")
    return chosen


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("the list is empty")
    return names


def _check(what: str, given: list[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"there is no {what} {unknown[0]}; see {', '.join(dict.fromkeys(known))}")
