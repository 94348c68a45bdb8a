"""Every name, argument and option of the released commit is still there. Additions are allowed."""

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def test_entry_points_and_extras_are_kept(surfaces):
    old, new = surfaces
    for part in ("entry points", "extras"):
        assert old[part]
        assert set(old[part]) <= set(new[part])


def test_names_and_arguments_are_kept(surfaces):
    old, new = (surface["library"] for surface in surfaces)
    assert {"coordinator.Coordinator()", "coordinator.fences.SqlFence.once"} <= set(old)
    assert [
        f"{name}: {problem}"
        for name, was in old.items()
        if not was.get("private")
        for problem in name_breaks(was, new.get(name))
    ] == []


def name_breaks(old, new):
    if new is None:
        yield "is gone"
    elif new["kind"] != old["kind"]:
        yield f"was {old['kind']}, is {new['kind']}"
    elif old["kind"] == "class":
        yield from (f"is no {base}" for base in old["bases"] if base not in new["bases"])
        yield from (f"subclasses need {n}" for n in new["abstract"] if n not in old["abstract"])
    elif old.get("value") != new.get("value"):
        yield f"was {old['value']}, is {new['value']}"
    # A property that returns a function is called as a method is, but shows no parameters.
    elif "parameters" in old and "parameters" in new:
        if old["awaited"] != new["awaited"]:
            yield "is not awaited" if old["awaited"] else "must be awaited"
        yield from call_breaks(old["parameters"], new["parameters"])


def call_breaks(old, new):
    """Why a call that fits the old parameters would fail, or mean something else."""
    kinds = {each["kind"] for each in new}
    positions = [each for each in new if each["kind"] in POSITIONAL]
    keywords = {each["name"]: each for each in new if each["kind"] in KEYWORD}
    matched = []
    for index, was in enumerate(old):
        name, kind = was["name"], was["kind"]
        if kind.startswith("VAR"):
            if kind not in kinds:
                yield f"does not take *{name}"
            continue
        at_position = positions[index] if index < len(positions) else None
        now = keywords.get(name) if kind in KEYWORD else at_position
        if now is None or (kind in POSITIONAL and now is not at_position):
            yield f"{name} is gone, or has moved"
            continue
        matched.append(now)
        if now["required"] and not was["required"]:
            yield f"{name} is required"
        # None may stand for the old default, to tell whether the argument was given.
        elif None not in (was["default"], now["default"]) and was["default"] != now["default"]:
            yield f"{name} defaults to {now['default']}, not {was['default']}"
    yield from (f"{p['name']} is required" for p in new if p["required"] and p not in matched)


def test_commands_and_options_are_kept(surfaces):
    old, new = (surface["commands"] for surface in surfaces)
    assert {"run", "status"} <= set(old)
    assert [name for name in old if name not in new] == []
    assert [
        f"coordinator {name}: {problem}"
        for name in old
        for problem in command_breaks(by_spelling(old[name]), by_spelling(new[name]))
    ] == []


def by_spelling(parameters):
    arguments = [each for each in parameters if each["param_type_name"] == "argument"]
    return {f"argument {number}": each for number, each in enumerate(arguments, 1)} | {
        flag: each
        for each in parameters
        if each not in arguments
        for flag in each["opts"] + each["secondary_opts"]
    }


def command_breaks(old, new):
    for name, now in new.items():
        if now["required"] and not (name in old and old[name]["required"]):
            yield f"{name} is required"
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        before, after = was["type"], now["type"]
        kept = {
            "whether it takes a value": was.get("is_flag") == now.get("is_flag"),
            "how many values it takes": now["nargs"] in (was["nargs"], -1),
            "whether it repeats": now["multiple"] or not was["multiple"],
            "its variable": was["envvar"] in (None, now["envvar"]),
            "its default": None in (was["default"], now["default"])
            or was["default"] == now["default"],
            "its choices": "choices" not in after
            or ("choices" in before and set(before["choices"]) <= set(after["choices"])),
            "its least value": after.get("min") is None
            or (before.get("min") is not None and after["min"] <= before["min"]),
            "its greatest value": after.get("max") is None
            or (before.get("max") is not None and after["max"] >= before["max"]),
        }
        yield from (f"{name} has changed {what}" for what, same in kept.items() if not same)
