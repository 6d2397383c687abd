"""Guessing what an array means from its name alone.

`role_of` gives the role of one key, and `meanings` decides among all the keys of a file.

A name matches either exactly, as `dones` does, or only probably, as `game_over` does. Other modules
check most probable matches against the data before they rely on them.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from replaytool.sources.recipe.roles import FLAGS, INDEXES, RING, STEP_ROLES, UPRIGHT, Meaning, Role

_OBSERVATION = "obs|obses|observations?"
_VIEW = "states?|images?|imgs?|frames?|pixels|rgb|pov|s|o"
_EPISODE = "(eps?|episodes?|traj|trajectory)"
# A name that matches one of these patterns, in any letter case, certainly has that role.
_EXACT = {
    Role.OBSERVATION: _OBSERVATION,
    Role.VIEW: _VIEW,
    Role.NEXT: f"(next|new)_?({_OBSERVATION}|{_VIEW})|({_OBSERVATION}|{_VIEW})_?(next|2|tp1)",
    Role.ACTION: "acts?|acs|actions?|a",
    Role.REWARD: "rews?|rewards?|r",
    Role.DONE: "dones?|d|is_done",
    Role.NOT_DONE: "not_?dones?",
    Role.TERMINATED: "terminals?|terminateds?|terminations?|is_terminal|absorbing",
    Role.TRUNCATED: "truncateds?|truncations?|timeouts?|time_outs?",
    Role.LAST: "is_last|last",
    Role.FIRST: "is_first|episode_starts?",
    Role.STOPS: f"{_EPISODE}_ends",
    Role.LENGTHS: f"({_EPISODE}_)?(lens|lengths)",
    Role.IDS: f"episode|{_EPISODE}_(ids?|idx|index)",
    Role.MARKS: "dones_float",  # set at every kind of ending
    Role.INFO: "infos?",
}
_RUN = "(ep|epi|episodes?|trajs?|trajectory|rollout|trial|game|run|path|demo|seq)"
# These are matched against the words of a name, both with and without its filler words. The data
# must agree with such a guess, and an exact name wins over it.
_LIKELY = {
    Role.OBSERVATION: "ob|obss|obsv|observ|observacions?",
    Role.ACTION: "ac|u|controls?|ctrl|moves?",
    Role.REWARD: "rwds?|rewrds?|(step|env|immediate)_rewards?",
    Role.DONE: f"({_RUN}_)?(done|over|ended|finished)|game_?over|end",
    Role.NOT_DONE: "masks?|non_?terminals?|not_terminals?|continues?",
    Role.TERMINATED: "terms?|terminate|terminal_states?",
    Role.TRUNCATED: "truncs?|truncate|time_limit(_truncated)?",
    Role.FIRST: f"firsts?|{_RUN}_starts?|new_{_RUN}",
    Role.STOPS: f"{_RUN}_ends?(_(idxs?|indices|index))?|end_(idxs?|indices)",
    Role.STARTS: f"({_RUN}_)?(offsets|starts|start_(idxs?|indices|index))",
    Role.LENGTHS: f"({_RUN}_)?(lens?|lengths?)|steps_per_{_RUN}",
    Role.IDS: f"({_RUN}|env|worker)(_(ids?|idxs?|index|indices|num|number|no|nr))?|eps_id|"
    "(n|num|i)_episode|agent_id",
    Role.COUNTER: f"({_RUN}_)?(t|steps?|time_?steps?)(_(id|idx|index|num|number|no|count))?",
    Role.POSITION: "pos|position|ptr|pointer|idx|index|top|cursor|next_idx|(cntr|counter|count)",
    Role.SIZE: "(crt_|n_|num_|real_)?(size|filled|entries|stored)",
    Role.FULL: "full|filled",
}
# Words that do not change what a name means, as in `expert_obs` or `reward_buffer`.
_FILLER_WORD = re.compile(
    "experts?|buf|buff|buffer|mem|memory|list|data|all|batch|arr|array|hist|history|current|cur|"
    "curr|taken|chosen|selected|flags?|is|np|tensor|store|storage|vec|vector|dict|replay|"
    "recorded|saved|train|training|human|teacher|expt|traj|trajs|demo|demos|seq|episode|ep|t"
)
_OBSERVATION_WORD = re.compile(
    f"{_OBSERVATION}|ob|states?|images?|imgs?|pixels|rgb|depth|cam|camera|screens?"
)
_ACTION_WORD = re.compile("acts?|actions?")
_NEXT = re.compile("next|new|nxt|prime|tp1|after|successor")
_PREVIOUS = re.compile("prev|previous|old|before|last|pre")
# Short forms of "next state", such as `s_`, `obs_t+1` and `ns`.
_SHORT_NEXT = re.compile(r"(s|o|obs|states?)(_|'|_?t\+?1|_?p)|n(s|o|obs|states?)")
# Words that make a name describe an observation or an action, as in `obs_mean` or `action_probs`.
_STATISTIC = re.compile("mean|stds?|var|dims?|shape|space|spec|names?|rms|low|high|final|terminal")
_ABOUT = re.compile(
    f"{_STATISTIC.pattern}|avg|min|max|sum|total|size|type|masks?|"
    "probs?|log|logp|logits|prob|dist|hidden|rnn|lstm|recurrent|init|initial|"
    "values?|q|count|num|n|len|scale|bounds?|noise|loss|entropy|kl|random|rng|optimizer|"
    "model|pred|predicted|delta|diff|error|id|idx|index|repeat|legal|valid|available|norm"
)
# The keys of a saved network or optimiser.
_WEIGHTS = re.compile(r"(weight|bias|kernel)(_\w+|:0)?$|running_(mean|var)|exp_avg|state_dict")

# How well a name matches a role. A lower rank is better.
_RANK_EXACT = 0  # such as `obs`
_RANK_LIKELY = 1  # such as `expert_obs`
_RANK_QUALIFIED = 2  # such as `obs_rgb`, which has a word of its own


class _Guess(NamedTuple):
    """The role that one name suggests. `qualifier` is its other words, as `rgb` in `obs_rgb`."""

    role: Role
    rank: int
    qualifier: str = ""

    @property
    def is_exact(self) -> bool:
        return self.rank == _RANK_EXACT


def words_of(name: str) -> list[str]:
    """Return the lower-case words of a name, which is split at punctuation and at camelCase."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _matching_role(patterns: Mapping[Role, str], name: str) -> Role | None:
    return next((role for role, pattern in patterns.items() if re.fullmatch(pattern, name)), None)


@lru_cache(maxsize=4096)
def _guess(head: str) -> _Guess | None:
    """Return the role that the head of a key suggests. The head is the part before any `/`."""
    if role := _matching_role(_EXACT, head.lower()):
        return _Guess(role, _RANK_EXACT)
    if _WEIGHTS.search(head):
        return None
    if _SHORT_NEXT.fullmatch(head.lower().lstrip("_")):
        return _Guess(Role.NEXT, _RANK_LIKELY)
    all_words = words_of(head)
    words = [word for word in all_words if not _FILLER_WORD.fullmatch(word)]
    for name in ("_".join(all_words), "_".join(words)):
        if role := _matching_role(_EXACT, name) or _matching_role(_LIKELY, name):
            return _Guess(role, _RANK_LIKELY)
    if words in (["obs1"], ["state1"], ["s1"]):
        return _Guess(Role.VIEW, _RANK_LIKELY)

    # A long name such as `obs_load_norm` is one feature of the observation, so fewer words rule
    # it out.
    without_next = [word for word in words if not _NEXT.fullmatch(word)]
    is_feature = len(without_next) > 2 and re.fullmatch(_OBSERVATION, without_next[0])
    excluding_word = _STATISTIC if is_feature else _ABOUT
    if any(map(excluding_word.fullmatch, words)):
        return None

    for marker, role in ((_NEXT, Role.NEXT), (_PREVIOUS, Role.PREVIOUS)):
        rest = [word for word in words if not marker.fullmatch(word)]
        if 0 < len(rest) < len(words):
            inner = _guess("_".join(rest))
            if inner is None or inner.role not in (Role.OBSERVATION, Role.VIEW):
                return None
            return _Guess(role, max(_RANK_LIKELY, inner.rank), inner.qualifier)
    for pattern, role in ((_ACTION_WORD, Role.ACTION), (_OBSERVATION_WORD, Role.VIEW)):
        for number, word in enumerate(words):
            if pattern.fullmatch(word):
                # `obs` adds nothing to a field's name, but `depth` does.
                is_generic = re.fullmatch(f"{_OBSERVATION}|ob|acts?|actions?", word)
                qualifier = words[:number] + words[number + 1 :] if is_generic else words
                return _Guess(role, _RANK_QUALIFIED, "_".join(qualifier))
    return None


@lru_cache(maxsize=4096)
def role_of(key: str) -> Role | None:
    """Return the role that a key suggests, or None.

    The part before the first `/` decides. Under `meta/`, the last part may give the episodes or a
    ring buffer's state, as in `meta/episode_ends`.
    """
    head, _, rest = key.partition("/")
    guess = _guess(head)
    if guess and not _WEIGHTS.search(rest):
        return guess.role
    if head not in ("meta", "metadata"):
        return None
    guess = _guess(rest.rpartition("/")[2])
    return guess.role if guess and guess.role in (*INDEXES, *RING, Role.FIRST) else None


def is_step_data(key: str) -> bool:
    """Return whether a key suggests observations, actions or rewards."""
    return role_of(key) in (*STEP_ROLES, Role.PREVIOUS)


def is_exact_observation_or_action(key: str) -> bool:
    """Return whether a key certainly shows a replay. Rewards do not, because logs have them too."""
    role = _matching_role(_EXACT, key.partition("/")[0].lower())
    return role in STEP_ROLES and role != Role.REWARD


@lru_cache(maxsize=4096)
def is_exact(key: str) -> bool:
    """Return whether the last part of a key is an exact name for some role."""
    return _matching_role(_EXACT, key.rpartition("/")[2].lower()) is not None


def is_needed(key: str) -> bool:
    """Return whether a key suggests anything that episodes are built from."""
    return role_of(key) not in (None, Role.INFO)


def meanings(keys: Collection[str], taken: Collection[Meaning] = ()) -> dict[str, Meaning]:
    """Return the meaning of each key that has one, choosing the best names for each role.

    `taken` are the meanings that `--map` has already given to other arrays.
    """
    return dict(_meanings(tuple(keys), tuple(taken)))


@lru_cache(maxsize=8)  # a source's files usually have the same keys
def _meanings(keys: tuple[str, ...], taken: tuple[Meaning, ...]) -> dict[str, Meaning]:
    guesses: dict[str, _Guess] = {}
    for key in keys:
        head = key.partition("/")[0]
        guess = _guess(head)
        if guess and role_of(key):
            guesses[head] = guess
    taken_roles = {meaning.role for meaning in taken}
    taken_roles |= {UPRIGHT.get(role, role) for role in taken_roles}
    by_head: dict[str, Meaning] = {}
    for wanted in (Role.ACTION, Role.REWARD, *FLAGS):
        if wanted not in taken_roles:
            by_head |= _meanings_for_role(wanted, _best_guesses(guesses, [wanted]))
    taken_observations = {meaning.field for meaning in taken if meaning.role == Role.OBSERVATION}
    if "observation" not in taken_observations:
        by_head |= _observation_meanings(
            guesses, keys, is_shared=bool(taken_observations), has_next=Role.NEXT in taken_roles
        )
    elif Role.NEXT not in taken_roles:
        next_heads = list(_best_guesses(guesses, [Role.NEXT]))
        if len(next_heads) == 1:
            by_head[next_heads[0]] = Meaning(Role.NEXT, "observation", is_sure=False)

    result = _info_meanings(keys)
    for key in keys:
        head, slash, rest = key.partition("/")
        meaning = by_head.get(head)
        role = role_of(key) or Role.INFO
        if meaning and (meaning.field or not rest) and not _WEIGHTS.search(rest):
            result[key] = meaning.with_subpath(slash + rest)
        elif role in (*INDEXES, *RING) and role not in taken_roles:
            result[key] = Meaning(role, is_sure=False)
        elif role == Role.FIRST and rest:
            result[key] = Meaning(Role.STARTS, is_sure=False)
    return result


def _info_meanings(keys: Iterable[str]) -> dict[str, Meaning]:
    """Return the meanings of keys such as `infos/x`, which is stored as `info/x`."""
    return {
        key: Meaning(Role.INFO, f"info/{key.partition('/')[2]}")
        for key in keys
        if role_of(key) == Role.INFO and key.partition("/")[2]
    }


def _best_guesses(guesses: Mapping[str, _Guess], roles: Collection[Role]) -> dict[str, _Guess]:
    """Return the exact names of the first role that has any, or else the other names of all roles.

    For actions, a name such as `expert_actions` also wins over one such as `gripper_action`.
    """
    for role in roles:
        exact = {
            head: guess for head, guess in guesses.items() if guess.role == role and guess.is_exact
        }
        if exact:
            return exact
    inexact = {head: guess for head, guess in guesses.items() if guess.role in roles}
    likely = {head: guess for head, guess in inexact.items() if guess.rank == _RANK_LIKELY}
    return likely if likely and Role.ACTION in roles else inexact


def _meanings_for_role(role: Role, chosen: Mapping[str, _Guess]) -> dict[str, Meaning]:
    """Return meanings for actions, rewards or flags. Several actions become `action/<name>`."""
    if role in FLAGS:
        return {head: Meaning(role, is_sure=guess.is_exact) for head, guess in chosen.items()}
    result = {}
    for head, guess in chosen.items():
        is_one_of_several = guess.qualifier and len(chosen) > 1
        field = f"{role.value}/{guess.qualifier}" if is_one_of_several else role.value
        result[head] = Meaning(role, field)
    return result


def _observation_meanings(
    guesses: Mapping[str, _Guess], keys: Collection[str], is_shared: bool, has_next: bool
) -> dict[str, Meaning]:
    """Return the meanings of the observations, and of the next observation of each.

    `is_shared` says that `--map` has already given some `observation/<name>`, and `has_next` that
    it has given the next observations.
    """
    observed = _best_guesses(guesses, [Role.OBSERVATION, Role.VIEW])
    following = {} if has_next else _best_guesses(guesses, [Role.NEXT])
    previous = _best_guesses(guesses, [Role.PREVIOUS])
    # Beside `prev_action`, a `prev_obs` is history too.
    has_history = any(re.match(f"({_PREVIOUS.pattern})_?act", key.lower()) for key in keys)
    has_exact_name = any(guess.is_exact for guess in observed.values())
    if previous and not observed:
        observed = previous
    elif len(previous) == len(observed) == 1 and not following and not has_history:
        following = observed  # as in (old_state, action, reward, state)
        observed = previous
    if not observed:
        return _meanings_from_next_pairs(keys)

    roles = {guess.role for guess in observed.values()}
    is_single = len(observed) == 1 or (has_exact_name and roles == {Role.OBSERVATION})
    labels = {head: guess.qualifier or head for head, guess in observed.items()}
    label_counts = Counter(labels.values())
    fields = {}
    for head, label in labels.items():
        if is_single and not is_shared:
            fields[head] = "observation"
        else:
            fields[head] = f"observation/{label if label_counts[label] == 1 else head}"
    result = {head: Meaning(Role.OBSERVATION, field) for head, field in fields.items()}

    for head, guess in following.items():
        partners = [other for other in observed if _base_name(other) == _base_name(head)]
        if len(observed) == 1 and not guess.qualifier and not partners:
            partners = list(observed)
        if partners or guess.is_exact:
            field = fields[partners[0]] if partners else f"observation/{_base_name(head)}"
            result[head] = Meaning(Role.NEXT, field, is_sure=guess.is_exact)
    return result


@lru_cache(maxsize=4096)
def _base_name(head: str) -> str:
    """Return a name without filler words or any word for "next", so that pairs can be matched."""
    name = re.sub(r"^(next|new)_?|_?(next|2|tp1)$", "", "_".join(words_of(head)))
    words = (word for word in name.split("_") if not _NEXT.fullmatch(word))
    return "_".join(word for word in words if not _FILLER_WORD.fullmatch(word))


def _meanings_from_next_pairs(keys: Collection[str]) -> dict[str, Meaning]:
    """Label each pair of unknown names such as `board` and `next_board` as an observation."""
    heads = dict.fromkeys(key.partition("/")[0] for key in keys if not role_of(key))
    next_heads = {
        _base_name(head): head for head in heads if any(map(_NEXT.fullmatch, words_of(head)))
    }
    pairs = {
        head: next_heads[_base_name(head)]
        for head in heads
        if head not in next_heads.values() and _base_name(head) in next_heads
    }
    result: dict[str, Meaning] = {}
    for head, next_head in pairs.items():
        field = "observation" if len(pairs) == 1 else f"observation/{head}"
        result[head] = Meaning(Role.OBSERVATION, field)
        result[next_head] = Meaning(Role.NEXT, field)
    return result
