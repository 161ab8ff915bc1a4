"""Hides all of a command line that could be a secret. Needs only the standard library."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"

_MOST_WORDS = 1024
_PYTHON = re.compile(r"(i?python|pypy)[\d.]*t?")
_SHELL = re.compile(r"(ba|da|k|z)?sh")
# Programs that run the command, script or module that follows their own options.
_PYTHON_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|deepspeed|accelerate|cProfile|pdb")
_LAUNCHER = re.compile(
    r"env|sudo|setpriv|nice|ionice|nohup|setsid|stdbuf|time|timeout|taskset|numactl|chrt"
    r"|srun|jsrun|aprun|mpirun|mpiexec|horovodrun"
)
_LAUNCHER_WITH_VERB = re.compile(r"(uv|poetry|pdm|pipenv|pixi|conda|mamba|micromamba|optap) run|accelerate launch")

_NOT_A_FILE = re.compile(r"://|^\w+=|\s-|\s\w+=|[;\n]")  # a URL, or a line of shell given as one word
_SCRIPT = re.compile(r"[\w./+-]+\.(py|sh)")
_PATH = re.compile(r"\.\.?/[\w./+-]+|/[a-z0-9_./+-]+")
_NUMBER = re.compile(r"[-+]?(?P<digits>[0-9]{1,16}(\.[0-9]{0,16})?|\.[0-9]{1,16})([eE][-+]?[0-9]{1,2})?")
_QUANTITY = re.compile(r"[0-9][0-9.,-]*[smhd]?|0x[0-9a-f]+")  # a time limit, or a set of cores
_NAME = re.compile(r"(--|-|\+\+|[+~])?[A-Za-z_][A-Za-z0-9_./-]{0,63}")
_SECRET_NAME = re.compile(
    r"pass(?!es)|pwd|secret|credential|auth|token(?!s|i[sz])|key(?!s)|(?<![a-z])(pin|otp|pw|code)(?![a-z])|^-p$", re.I
)
_SWITCH = re.compile(r"--(no|use|trust|enable|disable|skip)[-_]")  # so what follows may be the next flag
# Significant digits. A longer number may be a PIN or an account's, the more so if no name says what it is.
_NAMED_DIGITS, _BARE_DIGITS = 8, 5


def mask_command(words: Sequence[str]) -> list[str]:
    """Keeps the program, its script or module, the names of flags and variables, and plain numbers."""
    if len(words) > _MOST_WORDS:  # a glob, most likely
        return [*mask_command(words[: _MOST_WORDS - 1]), MASK]
    masked = [_mask_argument(word, words[index - 1] if index else "") for index, word in enumerate(words)]
    program: int | None = 0
    while program is not None and program < len(words) and not _NOT_A_FILE.search(words[program]):
        masked[program] = words[program]
        program = _next_program(words, program, masked)
    return masked


def _next_program(words: Sequence[str], program: int, masked: list[str]) -> int | None:
    """Where the program, script or module is that this one runs. Unmasks what is known to be harmless before it."""
    name, first = words[program].rpartition("/")[2], program + 1
    verb = words[first] if first < len(words) else ""
    if name == "optap" and verb in ("import", "simulate"):  # files, devices and workloads
        masked[first:] = [MASK if "://" in word else word for word in words[first:]]
        return None
    if _PYTHON.fullmatch(name):
        return _script(words, first, masked, switches="-[bBdEiIOPqRsSuvx]*m?", with_value="-[WX]")
    if _SHELL.fullmatch(name):
        return _script(words, first, masked, switches="-[eilnuvx]+|--login|--norc|--noprofile", with_value="-[eux]*o")
    if _LAUNCHER_WITH_VERB.fullmatch(f"{name} {verb}"):
        masked[first] = verb
        first += 1
    elif not _is_launcher(name):
        return None
    return _launched(words, first, masked, takes_module=bool(_PYTHON_LAUNCHER.fullmatch(name)))


def _script(words: Sequence[str], index: int, masked: list[str], *, switches: str, with_value: str) -> int | None:
    """Any other option, such as -c, may mean that an interpreter has no script."""
    while index < len(words) and (word := words[index]) != "-":
        if not word.startswith("-"):
            return index
        if re.fullmatch(f"{switches}|{with_value}", word):
            masked[index] = word
        elif not re.fullmatch(f"{with_value}.+", word):
            break
        index += 2 if re.fullmatch(with_value, word) else 1
    return None


def _launched(words: Sequence[str], first: int, masked: list[str], *, takes_module: bool) -> int | None:
    """A word after a flag may be its value or the program, so from there on a program is known only by its looks."""
    is_sure = True
    for index in range(first, len(words)):
        word, before = words[index], words[index - 1]
        follows_flag = before.startswith("-") and before != "--" and "=" not in before
        if word == "-np":
            masked[index] = word
        if word.startswith("-") or "=" in word or word == MASK or _QUANTITY.fullmatch(word):
            continue
        if follows_flag and _SECRET_NAME.search(before):
            is_sure = False
        elif _SCRIPT.fullmatch(word) or _runs_others(word) or (takes_module and before in ("-m", "--module")):
            return index
        elif follows_flag:
            is_sure = False
        elif is_sure or _PATH.fullmatch(word):
            return index
    return None


def _is_launcher(name: str) -> bool:
    return bool(_LAUNCHER.fullmatch(name) or _PYTHON_LAUNCHER.fullmatch(name))


def _runs_others(word: str) -> bool:
    name = word.rpartition("/")[2]
    return bool(_PYTHON.fullmatch(name) or _SHELL.fullmatch(name)) or _is_launcher(name)


def _mask_argument(word: str, before: str) -> str:
    flag = before if re.fullmatch(r"-[^=*]+", before) and before != "--" else ""
    if _SECRET_NAME.search(flag) and _is_name(flag) and not (_SWITCH.match(flag) and word.startswith("--")):
        return MASK
    if word in ("", "-", "--") or _is_plain_number(word, flag if flag.startswith("--") else ""):
        return word
    name, equals, value = word.partition("=")
    if re.match("-[A-Za-z]", word):  # its value may be attached, as in -pSECRET
        return word if len(word) == 2 or _is_plain_number(word[2:], word[:2]) else word[:2] + MASK
    if not _is_name(name):
        return MASK
    if not equals:
        return word if word.startswith("--") else MASK
    if _is_plain_number(value, name):
        return word
    # Base64 ends in "=", and a flag's value may be a password with one inside.
    may_be_one_value = not value.strip("=") or (flag and not name.isupper())
    return MASK if may_be_one_value and not word.startswith("--") else f"{name}={MASK}"


def _is_name(word: str) -> bool:
    """Generated secrets have long runs of characters, or mix both cases with digits."""
    is_mixed = all(re.search(kind, word) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return bool(_NAME.fullmatch(word)) and not is_mixed and not re.search("[A-Za-z0-9]{24}|[0-9]{4}", word)


def _is_plain_number(word: str, name: str) -> bool:
    """Or a short list of them, such as 0,1."""
    numbers = [_NUMBER.fullmatch(each) for each in word.split(",")]
    digits = sum(len(number["digits"].replace(".", "").strip("0")) for number in numbers if number)
    most = _NAMED_DIGITS if len(name) > 2 else _BARE_DIGITS
    return all(numbers) and digits <= most and not _SECRET_NAME.search(name)
