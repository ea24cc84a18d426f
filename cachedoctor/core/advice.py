"""What to do about a finding. It stays data until it is printed, so that a report can give a
command the user's own paths, or leave out a sentence that does not apply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachedoctor import words


class Command(NamedTuple):
    """A cachedoctor command that works on the caches which a report is about."""

    name: str
    options: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    """The paths and the options that lead it to those caches."""

    def __str__(self) -> str:
        arguments = (word for word in self.arguments if word not in self.options)
        return f"`{words.command(self.name, *arguments, *self.options)}`"


Part = str | Command
Sentence = tuple[Part, ...]


@dataclass(frozen=True, init=False)
class Advice:
    """A few sentences. Where a report gives them twice, the second time has only the first."""

    sentences: tuple[Sentence, ...]

    def __init__(self, *sentences: str | Sentence | Advice) -> None:
        flat: list[Sentence] = []
        for sentence in sentences:
            if isinstance(sentence, Advice):
                flat += sentence.sentences
            else:
                flat.append((sentence,) if isinstance(sentence, str) else sentence)
        object.__setattr__(self, "sentences", tuple(flat))

    def __str__(self) -> str:
        return " ".join("".join(map(str, sentence)) for sentence in self.sentences)

    def __bool__(self) -> bool:
        return bool(self.sentences)

    def suggests(self, *commands: str) -> bool:
        """Tell whether it has a command of one of these names."""
        parts = (part for sentence in self.sentences for part in sentence)
        return any(isinstance(part, Command) and part.name in commands for part in parts)

    def first_sentence(self) -> Advice:
        return Advice(*self.sentences[:1])

    def without(self, sentence: Sentence) -> Advice:
        return Advice(*(other for other in self.sentences if other != sentence))

    def without_commands(self, *commands: str) -> Advice:
        """Leave out the sentences that suggest one of these commands."""
        return Advice(*(s for s in self.sentences if not Advice(s).suggests(*commands)))

    def map(self, change: Callable[[Part], Part]) -> Advice:
        return Advice(*(tuple(map(change, sentence)) for sentence in self.sentences))

    def with_arguments(self, by_command: Mapping[str, Sequence[str]]) -> Advice:
        """Give each command the arguments that are listed for its name."""

        def fill(part: Part) -> Part:
            if isinstance(part, Command) and part.name in by_command:
                return part._replace(arguments=tuple(by_command[part.name]))
            return part

        return self.map(fill)


FIX = Command("fix")
FIX_DEEP = Command("fix", ("--deep",))
PRUNE_KERNEL = Command("prune", ("--kernel", "NAME"))
PRUNE_STALE = Command("prune", ("--stale",))
SHOW_STALE = Command("prune", ("--stale", "--dry-run"))
VERIFY = Command("verify")
ADD_FOR_ROOT: Sentence = ("Add --for-root if jobs see the cache elsewhere.",)
ELSEWHERE = (
    "`export TORCHINDUCTOR_CACHE_DIR=/var/tmp/inductor-$(id -u) "
    "TRITON_CACHE_DIR=/var/tmp/triton-$(id -u)`"
)
"""A part for which `explain` puts a line that suits the cache in the log."""
