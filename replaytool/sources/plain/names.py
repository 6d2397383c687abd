"""What people mean by the names that they give their arrays."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

STEP_ROLES = ("observation", "view", "next", "action", "reward")
FLAGS = ("done", "not done", "terminated", "truncated", "last", "first")
INDEXES = ("stops", "starts", "lengths", "ids", "marks", "counter")
RING = ("position", "size", "full")

_OBSERVATION = "obs|obses|observations?"
_VIEW = "states?|images?|imgs?|frames?|pixels|rgb|pov|s|o"
_EPISODE = "(eps?|episodes?|traj|trajectory)"
# A name that is exactly one of these means it.
_EXACT = {
    "observation": _OBSERVATION,
    "view": _VIEW,
    "next": f"(next|new)_?({_OBSERVATION}|{_VIEW})|({_OBSERVATION}|{_VIEW})_?(next|2|tp1)",
    "action": "acts?|acs|actions?|a",
    "reward": "rews?|rewards?|r",
    "done": "dones?|d|is_done",
    "not done": "not_?dones?",
    "terminated": "terminals?|terminateds?|terminations?|is_terminal|absorbing",
    "truncated": "truncateds?|truncations?|timeouts?|time_outs?",
    "last": "is_last|last",
    "first": "is_first|episode_starts?",
    "stops": f"{_EPISODE}_ends",
    "lengths": f"({_EPISODE}_)?(lens|lengths)",
    "ids": f"episode|{_EPISODE}_(ids?|idx|index)",
    "marks": "dones_float",  # set at every kind of ending
    "info": "infos?",
}
_RUN = "(ep|epi|episodes?|trajs?|trajectory|rollout|trial|game|run|path|demo|seq)"
# These fit a name's words, less the idle ones. The data must agree, and an exact name wins.
_LIKELY = {
    "observation": "ob|obss|obsv|observ|observacions?",
    "action": "ac|u|controls?|ctrl|moves?",
    "reward": "rwds?|rewrds?|(step|env|immediate)_rewards?",
    "done": f"({_RUN}_)?(done|over|ended|finished)|game_?over|end",
    "not done": "masks?|non_?terminals?|not_terminals?|continues?",
    "terminated": "terms?|terminate|terminal_states?",
    "truncated": "truncs?|truncate|time_limit(_truncated)?",
    "first": f"firsts?|{_RUN}_starts?|new_{_RUN}",
    "stops": f"{_RUN}_ends?(_(idxs?|indices|index))?|end_(idxs?|indices)",
    "starts": f"({_RUN}_)?(offsets|starts|start_(idxs?|indices|index))",
    "lengths": f"({_RUN}_)?(lens?|lengths?)|steps_per_{_RUN}",
    "ids": f"({_RUN}|env|worker)(_(ids?|idxs?|index|indices|num|number|no|nr))?|eps_id|"
    "(n|num|i)_episode|agent_id",
    "counter": f"({_RUN}_)?(t|steps?|time_?steps?)(_(id|idx|index|num|number|no|count))?",
    "position": "pos|position|ptr|pointer|idx|index|top|cursor|next_idx|(cntr|counter|count)",
    "size": "(crt_|n_|num_|real_)?(size|filled|entries|stored)",
    "full": "full|filled",
}
_IDLE = re.compile(
    "experts?|buf|buff|buffer|mem|memory|list|data|all|batch|arr|array|hist|history|current|cur|"
    "curr|taken|chosen|selected|flags?|is|np|tensor|store|storage|vec|vector|dict|replay|"
    "recorded|saved|train|training|human|teacher|expt|traj|trajs|demo|demos|seq|episode|ep|t"
)
_SEEN = re.compile(f"{_OBSERVATION}|ob|states?|images?|imgs?|pixels|rgb|depth|cam|camera|screens?")
_ACTED = re.compile("acts?|actions?")
_NEXT = re.compile("next|new|nxt|prime|tp1|after|successor")
_PREVIOUS = re.compile("prev|previous|old|before|last|pre")
_SHORT_NEXT = re.compile(r"(s|o|obs|states?)(_|'|_?t\+?1|_?p)|n(s|o|obs|states?)")
# Words that make a name something about an observation or an action, and not the thing itself.
_STATISTIC = re.compile("mean|stds?|var|dims?|shape|space|spec|names?|rms|low|high|final|terminal")
_ABOUT = re.compile(
    f"{_STATISTIC.pattern}|avg|min|max|sum|total|size|type|masks?|"
    "probs?|log|logp|logits|prob|dist|hidden|rnn|lstm|recurrent|init|initial|"
    "values?|q|count|num|n|len|scale|bounds?|noise|loss|entropy|kl|random|rng|optimizer|"
    "model|pred|predicted|delta|diff|error|id|idx|index|repeat|legal|valid|available|norm"
)
_WEIGHTS = re.compile(r"(weight|bias|kernel)(_\w+|:0)?$|running_(mean|var)|exp_avg|state_dict")


class Meaning(NamedTuple):
    """A role, and for step data the field. One that is not `is_sure` yields to the data."""

    role: str
    field: str = ""
    is_sure: bool = True


class _Guess(NamedTuple):
    """`rank` is 0 for an exact name, 1 for one with idle words, and 2 for one with `others`."""

    role: str
    rank: int
    others: str = ""


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _fitting(table: Mapping[str, str], name: str) -> str | None:
    return next((role for role, words in table.items() if re.fullmatch(words, name)), None)


@lru_cache(maxsize=4096)
def _guess(head: str) -> _Guess | None:
    if role := _fitting(_EXACT, head.lower()):
        return _Guess(role, 0)
    if _WEIGHTS.search(head):
        return None
    if _SHORT_NEXT.fullmatch(head.lower().lstrip("_")):
        return _Guess("next", 1)
    every = words_of(head)
    words = [word for word in every if not _IDLE.fullmatch(word)]
    for name in ("_".join(every), "_".join(words)):
        if role := _fitting(_EXACT, name) or _fitting(_LIKELY, name):
            return _Guess(role, 1)
    if words in (["obs1"], ["state1"], ["s1"]):
        return _Guess("view", 1)
    own = [word for word in words if not _NEXT.fullmatch(word)]
    is_column = len(own) > 2 and re.fullmatch(_OBSERVATION, own[0])  # like obs_load_norm
    if any(map((_STATISTIC if is_column else _ABOUT).fullmatch, words)):
        return None
    for marker, role in ((_NEXT, "next"), (_PREVIOUS, "previous")):
        rest = [word for word in words if not marker.fullmatch(word)]
        if 0 < len(rest) < len(words):
            inner = _guess("_".join(rest))
            is_seen = inner is not None and inner.role in ("observation", "view")
            return _Guess(role, max(1, inner.rank), inner.others) if inner and is_seen else None
    for pattern, role in ((_ACTED, "action"), (_SEEN, "view")):
        if place := next((n for n, word in enumerate(words, 1) if pattern.fullmatch(word)), 0):
            is_label = re.fullmatch(f"{_OBSERVATION}|ob|acts?|actions?", words[place - 1])
            return _Guess(role, 2, "_".join(words[: place - bool(is_label)] + words[place:]))
    return None


def role_of(key: str) -> str | None:
    """By its first part. A border or a ring's position may also be the last, as in `meta/size`."""
    head, _, rest = key.partition("/")
    if (guess := _guess(head)) and not _WEIGHTS.search(rest):
        return guess.role
    guess = _guess(rest.rpartition("/")[2]) if re.fullmatch("meta(data)?", head) else None
    return guess.role if guess and guess.role in (*INDEXES, *RING, "first") else None


def is_step_data(key: str) -> bool:
    return role_of(key) in (*STEP_ROLES, "previous")


def is_plainly_a_replays(key: str) -> bool:
    """A log has rewards too."""
    return _fitting(_EXACT, key.partition("/")[0].lower()) in set(STEP_ROLES) - {"reward"}


def is_exact(key: str) -> bool:
    return _fitting(_EXACT, key.rpartition("/")[2].lower()) is not None


def is_needed(key: str) -> bool:
    return role_of(key) not in (None, "info")


def meanings(keys: Collection[str], taken: Collection[Meaning] = ()) -> dict[str, Meaning]:
    """The keys that have a meaning by their names. `taken` are those that the user gave others."""
    heads = dict.fromkeys(key.partition("/")[0] for key in keys if role_of(key))
    guesses = {head: guess for head in heads if (guess := _guess(head))}
    roles = {meaning.role for meaning in taken}
    found: dict[str, Meaning] = {}
    for role in ("action", "reward", *FLAGS):
        if role not in roles:
            found |= _named(role, _best(guesses, [role]))
    seen = {meaning.field for meaning in taken if meaning.role == "observation"}
    if "observation" not in seen:
        found |= _observations(guesses, keys, is_shared=bool(seen), has_next="next" in roles)
    elif "next" not in roles and len(following := _best(guesses, ["next"])) == 1:
        found[next(iter(following))] = Meaning("next", "observation", is_sure=False)
    result = {}
    for key in keys:
        head, slash, rest = key.partition("/")
        meaning, role = found.get(head), role_of(key) or ""
        if meaning and (meaning.field or not rest) and not _WEIGHTS.search(rest):
            result[key] = meaning._replace(field=meaning.field and meaning.field + slash + rest)
        elif role == "info" and rest:
            result[key] = Meaning("info", f"info/{rest}")
        elif role in (*INDEXES, *RING) and role not in roles:
            result[key] = Meaning(role, is_sure=False)
        elif role == "first" and rest:
            result[key] = Meaning("starts", is_sure=False)
    return result


def _best(guesses: Mapping[str, _Guess], roles: Iterable[str]) -> dict[str, _Guess]:
    """Those of the first role that has exact names, or else all that are likely."""
    for role in roles:
        if exact := {head: g for head, g in guesses.items() if g[:2] == (role, 0)}:
            return exact
    likely = {head: guess for head, guess in guesses.items() if guess.role in roles}
    plain = {head: guess for head, guess in likely.items() if guess.rank == 1}
    return plain if plain and "action" in roles else likely


def _named(role: str, chosen: Mapping[str, _Guess]) -> dict[str, Meaning]:
    if role in FLAGS:
        return {head: Meaning(role, is_sure=not guess.rank) for head, guess in chosen.items()}
    return {
        head: Meaning(role, f"{role}/{guess.others}" if guess.others and len(chosen) > 1 else role)
        for head, guess in chosen.items()
    }


def _observations(
    guesses: Mapping[str, _Guess], keys: Collection[str], is_shared: bool, has_next: bool
) -> dict[str, Meaning]:
    seen = _best(guesses, ["observation", "view"])
    following = {} if has_next else _best(guesses, ["next"])
    earlier = _best(guesses, ["previous"])
    has_history = any(re.match(f"({_PREVIOUS.pattern})_?act", key.lower()) for key in keys)
    is_exact = any(not guess.rank for guess in seen.values())
    if earlier and not seen:
        seen = earlier
    elif len(earlier) == len(seen) == 1 and not following and not has_history:
        seen, following = earlier, seen  # as in (old_state, action, reward, state)
    if not seen:
        return _by_successors(keys)
    is_single = len(seen) == 1 or (is_exact and {g.role for g in seen.values()} == {"observation"})
    labels = {head: guess.others or head for head, guess in seen.items()}
    counts = Counter(labels.values())
    fields = {
        head: "observation"
        if is_single and not is_shared
        else f"observation/{label if counts[label] == 1 else head}"
        for head, label in labels.items()
    }
    found = {head: Meaning("observation", field) for head, field in fields.items()}
    for head, guess in following.items():
        partners = [each for each in seen if _stem(each) == _stem(head)]
        if len(seen) == 1 and not guess.others and not partners:
            partners = list(seen)
        if partners or not guess.rank:
            field = fields[partners[0]] if partners else f"observation/{_stem(head)}"
            found[head] = Meaning("next", field, is_sure=not guess.rank)
    return found


def _stem(head: str) -> str:
    name = re.sub(r"^(next|new)_?|_?(next|2|tp1)$", "", "_".join(words_of(head)))
    words = (word for word in name.split("_") if not _NEXT.fullmatch(word))
    return "_".join(word for word in words if not _IDLE.fullmatch(word))


def _by_successors(keys: Collection[str]) -> dict[str, Meaning]:
    """Whatever has a `next_` twin is observed, as `x` is beside `next_x`."""
    heads = dict.fromkeys(key.partition("/")[0] for key in keys if not role_of(key))
    later = {_stem(head): head for head in heads if any(map(_NEXT.fullmatch, words_of(head)))}
    pairs = {h: later[_stem(h)] for h in heads if h not in later.values() and _stem(h) in later}
    found: dict[str, Meaning] = {}
    for head, twin in pairs.items():
        field = "observation" if len(pairs) == 1 else f"observation/{head}"
        found |= {head: Meaning("observation", field), twin: Meaning("next", field)}
    return found
