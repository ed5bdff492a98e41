"""Call stacks, which tell where in the user's loops something happens."""

import dis
import os
import sys
import threading
from functools import lru_cache
from types import CodeType, FrameType

from workbench import conventions
from workbench.execution.source_lines import is_library_code
from workbench.monitoring.facts import Place, is_users

# Each frame's code and line, the outermost first.
Stack = tuple[tuple[CodeType, int], ...]

_OWN_LOOP = os.path.join(os.path.dirname(conventions.__file__), "training", "")
# The latest stacks, by each frame's code's id and instruction. A stack keeps those ids unique.
_known: dict[tuple[int, ...], Stack] = {}
_MAX_KNOWN = 256


def call_stack(thread: int | None = None) -> Stack:
    """The stack of this thread or of another. That of a thread which has ended is empty.

    A loop gets the same object in each step, since finding a frame's line is slow.
    """
    if thread is not None and thread != threading.get_ident():
        return _stack_from(sys._current_frames().get(thread))
    frame: FrameType | None = sys._getframe(1)
    places: list[int] = []
    while frame is not None:
        places += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    if (stack := _known.get(key := tuple(places))) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        stack = _known[key] = _stack_from(sys._getframe(1))
    return stack


def _stack_from(frame: FrameType | None) -> Stack:
    found = []
    while frame is not None:
        found.append((frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(reversed(found))


def users_frames(stack: Stack) -> Stack:
    """The frames of the user's own code, the innermost first."""
    return tuple(frame for frame in reversed(stack) if is_users(frame[0]))


def place_of(stack: Stack) -> Place | None:
    return next((Place.at(*frame) for frame in users_frames(stack)), None)


def is_own_loop(stack: Stack) -> bool:
    """Whether this is `wb.fit` at work on a model that the user also watches."""
    return any(code.co_filename.startswith(_OWN_LOOP) for code, _ in stack)


def comes_earlier_in_loop(first: Stack, second: Stack) -> bool:
    """Whether both are in the body of one loop, and the first stands above the second."""
    return shares_loop(first, second) and precedes(first, second)


def precedes(first: Stack, second: Stack) -> bool:
    """Whether the first stands above the second in the function where they part."""
    depth = common_depth(first, second)
    return _part_in_one_function(first, second) and first[depth][1] < second[depth][1]


def shares_loop(first: Stack, second: Stack) -> bool:
    """Whether the function where two stacks part has one loop around both."""
    if not _part_in_one_function(first, second):
        return False
    depth = common_depth(first, second)
    return any(second[depth][1] in loop for loop in _loops_around(*first[depth]))


def is_in_innermost_loop(stack: Stack, of: Stack) -> bool:
    """Whether a stack is inside the innermost of the loops that another is in."""
    if not (loops := loops_of(of)):
        return False
    depth, lines = loops[-1]
    if common_depth(stack, of) < depth or len(stack) <= depth:
        return False
    return stack[depth][0] is of[depth][0] and stack[depth][1] in lines


def loops_of(stack: Stack) -> list[tuple[int, range]]:
    """The loops that a stack is in, the outermost first, each as its frame's depth and lines."""
    # Torch and Workbench loop only over hooks and observers.
    last = max((at for at, (code, _) in enumerate(stack) if not is_library_code(code)), default=-1)
    frames = enumerate(stack[: last + 1])
    return [(depth, loop) for depth, frame in frames for loop in _loops_around(*frame)]


def loops_since(stack: Stack, other: Stack) -> int:
    """How many loops a stack is in, from the function on where it parts from another."""
    return sum(depth >= common_depth(stack, other) for depth, _ in loops_of(stack))


def users_loops(stack: Stack) -> int:
    """How many loops of the user's lie around a call, up to the nearest library that calls them."""
    count, has_begun = 0, False
    for code, line in reversed(stack):
        if is_users(code):
            count, has_begun = count + len(_loops_around(code, line)), True
        elif has_begun:
            break
    return count


def _part_in_one_function(first: Stack, second: Stack) -> bool:
    depth = common_depth(first, second)
    return depth < min(len(first), len(second)) and first[depth][0] is second[depth][0]


def common_depth(first: Stack, second: Stack) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    unequal = (at for at, (a, b) in pairs if a[0] is not b[0] or a[1] != b[1])
    return next(unequal, min(len(first), len(second)))


def _loops_around(code: CodeType, line: int) -> list[range]:
    return [loop for loop in _loops_in(code) if line in loop]


@lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[range]:
    """The lines of each loop, the longest first. They come from bytecode, which needs no source."""
    instructions, ends = list(dis.get_instructions(code)), {}
    for at, jump in enumerate(instructions):
        # From Python 3.12 on, an exception handler jumps back too.
        is_handler = any(each.opname == "POP_EXCEPT" for each in instructions[at - 3 : at])
        if "JUMP_BACKWARD" in jump.opname and "INTERRUPT" not in jump.opname and not is_handler:
            ends[jump.argval] = jump.offset
    loops = set()
    for start, end in ends.items():
        inside = (each.positions for each in instructions if start <= each.offset <= end)
        if lines := [each.lineno for each in inside if each and each.lineno]:
            loops.add(range(min(lines), max(lines) + 1))
    # A `continue` in a `while` makes a second, shorter loop from the same line.
    by_start = {loop.start: loop for loop in sorted(loops, key=len)}
    return sorted(by_start.values(), key=len, reverse=True)
