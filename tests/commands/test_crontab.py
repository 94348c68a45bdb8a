"""Reading crontabs, and what `coordinator preview` makes of them."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import ConfigError
from coordinator._cli import main
from coordinator._commands import crontab
from coordinator._model import check_name
from tests.support.wrappers import COORDINATOR

SAMPLE = """\
# Reports for the Zürich office
SHELL=/bin/bash
TITLE = 'month end '

@weekly report --mode=full
05 09 * * MON-fri\treport "$TITLE" >/tmp/$(date +\\%F)
CRON_TZ=Asia/Tokyo
 0 6 1 feb,Aug * mail ops%Dear all,%%100\\% done
"""


def read(text, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return crontab.read(io.BytesIO(data), "jobs", **options)


def only(text, **options):
    [entry] = read(text, **options).entries
    return entry


def names(text):
    return [entry.name for entry in read(text).entries]


@pytest.fixture
def preview(tmp_path, capsys):
    def call(text, *options):
        (tmp_path / "jobs").write_text(text)
        with pytest.raises(SystemExit) as exit:
            main(["preview", str(tmp_path / "jobs"), *options])
        return exit.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture
def times(preview):
    def call(text, start, count, *options):
        code, out, _ = preview(text, "--json", "--from", start, "--count", str(count), *options)
        assert code == 0
        return [time[5:16] for entry in json.loads(out) for time in entry["times"]]

    return call


def test_variables_and_zones_apply_to_the_entries_below_them():
    weekly, weekdays, mail = read(SAMPLE).entries
    assert (weekly.line, weekly.command, weekly.tz) == (5, "report --mode=full", "UTC")
    assert weekly.variables == {"SHELL": "/bin/bash", "TITLE": "month end "}
    assert weekdays.command == 'report "$TITLE" >/tmp/$(date +%F)'
    assert (mail.command, mail.stdin) == ("mail ops", "Dear all,\n\n100% done\n")
    assert mail.tz == "Asia/Tokyo"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("\n", " \t\n\n"),
        lambda text: text.replace("05 09 *", "05\t09   *").replace("@weekly", "@Weekly"),
        lambda text: text.encode("latin-1"),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(save):
    assert read(save(SAMPLE)).entries == read(SAMPLE).entries


@pytest.mark.parametrize(
    ("text", "command", "stdin"),
    [
        (r"echo a\\%b", "echo a\\", "b\n"),
        (r"grep 'a\\.b\\\%\\\\'%c\\d", r"grep 'a\.b\%\\'", "c\\\\d\n"),
        (r"printf 'a\n' # stays", r"printf 'a\n' # stays", ""),
        ("cat%one%", "cat", "one\n"),
        ("A=1 env", "A=1 env", ""),
        ("-n backup", "backup", ""),
    ],
)
def test_the_command_column(text, command, stdin):
    entry = only(f"-* * * * * {text}")
    assert (entry.command, entry.stdin) == (command, stdin)


def test_the_user_column():
    assert only("@daily www-data\tsync now", user_column=True).user == "www-data"
    assert only("0 0 * * * mon sync now", user_column=True).command == "sync now"
    assert "--user-column" in read("@daily root sync").warnings[0]
    with pytest.raises(ConfigError, match=r"line 1: .* a user, then a command"):
        read("@daily sync", user_column=True)


def test_names_survive_moves_comments_and_variables():
    one, two = names("0 1 * * * cd /srv && ./bin/backup.sh\n0 2 * * * cd /srv && ./bin/backup.sh")
    assert one.startswith("backup.sh-") and one != two
    moved = (
        "A=1\n0  2 * * *\tcd /srv && ./bin/backup.sh\n# new\n0 1 * * * cd /srv && ./bin/backup.sh"
    )
    assert names(moved) == [two, one]


def test_equal_lines_both_run_and_are_told_apart_by_their_variables():
    east, west = "SITE=east\n@daily sync\n", "SITE=west\n@daily sync\n"
    assert len(set(names(east + west))) == 2
    assert names(east + west) == names(west + east)[::-1]


def test_options_belong_to_the_next_entry_only():
    first, second = read(
        "# coordinator: name=backup attempts = 3\n"
        "#Coordinator: timeout=1h30m, catch-up=ALL overlap=true\n"
        "# 2 copies go to the vault\n\n@daily one\n# coordinator: runs these\n@daily two"
    ).entries
    assert (first.name, first.attempts, first.timeout) == ("backup", 3, 5400)
    assert (first.catch_up, first.overlap) == ("all", True)
    assert (second.attempts, second.timeout, second.overlap) == (1, None, False)


def test_a_url_and_a_command_are_taken_as_written():
    url, hook = "https://ping.example/a,b?c=d", "mail -s 'a = b, 5%' name=ops ping=x"
    entry = only(
        f'# coordinator: On-Failure = "{hook}", PING={url}, name=x\n'
        "# coordinator: retries=2 backoff=1m keep-output=Never notify_timeout=5s\n@daily one"
    )
    assert (entry.ping, entry.on_failure, entry.name) == (url, hook, "x")
    assert (entry.retries, entry.backoff, entry.notify_timeout) == (2, 60, 5)
    assert (entry.keep_output, entry.attempts) == ("never", 1)
    assert names("# coordinator: retries=1 ping=$URL on_failure=b\n@daily a") == names("@daily a")
    assert "without retries" in read("# coordinator: backoff=1m\n@daily a").warnings[0]


@pytest.mark.parametrize(
    "line",
    [
        "# coordinator: ping=ping.example/hush",
        "# coordinator: ping=ftp://ping.example/hush",
        "# coordinator: ping=https://a:b@ping.example/hush",
        "# coordinator: ping=https://ping.example:port/hush",
        "# coordinator: ping=https://ping.example/ hush",
        "# coordinator: pong=https://ping.example/hush",
        "https://ping.example/hush",
    ],
)
def test_a_refusal_does_not_show_a_pings_url(preview, line):
    code, out, err = preview(f"{line}\n@daily x")
    assert code == 2 and "line 1" in err and "hush" not in out + err


def test_preview_shows_the_options_but_no_url(preview):
    options = "retries=2 ping=https://ping.example/hush on_failure='page ops'"
    _, out, _ = preview(f"# coordinator: {options}\n@daily x")
    assert "2 times, first after 10s" in out and "page ops" in out
    assert "ping.example" in out and "hush" not in out


@pytest.mark.parametrize("disabled", ["#0 1 * * * old", "# @daily old", "# 0 1 * jan mon old"])
def test_options_are_disabled_with_their_entry(disabled):
    assert only(f"# coordinator: name=old\n{disabled}\n@daily new").name.startswith("new-")


def test_each_setting_that_has_no_effect_gets_one_warning():
    warnings = read("MAILTO=a\n@daily x\nMAILTO=b\nRANDOM_DELAY=5\nTZ=Asia/Tokyo").warnings
    assert [warning.split()[2:4] for warning in warnings] == [
        ["1:", "MAILTO"],
        ["4:", "RANDOM_DELAY"],
        ["5:", "TZ"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("61 * * * * x", "minute"),
        ("* * * * x", "five time fields"),
        ("* * * * echo hello", "day-of-week"),
        ("*/5 * * * * * x", "sixth time field"),
        ("0 0 12 * * MON-FRI x", "sixth time field"),
        ("@fortnightly x", "unknown schedule"),
        ("@every soon x", "bad interval"),
        ("@daily", "then a command"),
        ("-", "then a command"),
        ("@daily %input", "no command"),
        ("CRON_TZ=Mars/Olympus", "unknown time zone"),
        ("export A=1", "without 'export'"),
        ('A="x" # why', "closing quote"),
        ("9~3 * * * * x", "lower number first"),
        ("99 0 31 2 * x", "minute"),
        ("# coordinator: retry=3", "bad option 'retry=3'"),
        ("# coordinator: retries=100", "bad option"),
        ("# coordinator: backoff=2d", "24h at most"),
        ("# coordinator: notify_timeout=1h", "10m at most"),
        ("# coordinator: keep_output=no", "bad option"),
        ("# coordinator: on_failure=mail ops", "in quotes"),
        ("# coordinator: on_failure='mail ops", "two plain quotes"),
        ("# coordinator: on_failure=\u201cmail ops\u201d", "two plain quotes"),
        ("# coordinator: ping=", "needs a value"),
        ("# coordinator: name=a/b", "bad task name"),
        ("@daily a\0b", "NUL"),
        pytest.param("@daily " + "x" * crontab.MAX_LINE, "move it to a script", id="long"),
    ],
)
def test_a_bad_line_is_refused_by_number(line, message):
    with pytest.raises(ConfigError, match=f"jobs, line 2: .*{message}"):
        read(f"@daily fine\n{line}\n")


def test_a_name_cannot_be_used_twice():
    with pytest.raises(ConfigError, match=r"line 4: .* line 2"):
        read("# coordinator: name=x\n@daily a\n# coordinator: name=x\n@daily b")
    with pytest.raises(ConfigError, match="'a-"):
        read(f"@daily a\n# coordinator: name={names('@daily a')[0]}\n@daily b")


def test_limits():
    with pytest.raises(ConfigError, match="4 MiB"):
        crontab.load("/dev/zero")
    with pytest.raises(ConfigError, match=r"line 20001: over 20,000 entries"):
        read("@reboot x\n" * 20_001)
    with pytest.raises(ConfigError, match="UTF-16"):
        read(SAMPLE.encode("utf-16"))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"*0579,-/~%\\=#'\"\n\t é?L", " * ", "* * * * * ", "sun", "@daily ", "x"])
    ).map("".join),
    st.booleans(),
)
def test_any_text_is_read_or_refused(text, user_column):
    try:
        entries = read(text, user_column=user_column).entries
    except ConfigError as error:
        assert str(error).startswith("jobs, line ")
    else:
        assert len({check_name(entry.name, "task") for entry in entries}) == len(entries)


def test_preview_as_json(preview):
    code, out, err = preview(
        SAMPLE + "@reboot warm", "--json", "--from=2031-01-05T00:00Z", "--count=1"
    )
    assert (code, err) == (0, "")
    assert json.loads(out) == [
        {"line": 5, "command": "report --mode=full", "times": ["2031-01-12T00:00:00+00:00"]},
        {
            "line": 6,
            "command": 'report "$TITLE" >/tmp/$(date +%F)',
            "times": ["2031-01-06T09:05:00+00:00"],
        },
        {"line": 8, "command": "mail ops", "times": ["2031-01-31T21:00:00+00:00"]},
        {"line": 9, "command": "warm", "times": []},
    ]


def test_preview_in_words_shows_no_control_characters(preview):
    _, out, _ = preview("30 7 * * 4 echo \x1b[2J", "--from=2031-01-01", "--tz=Europe/Rome")
    assert "At 07:30 on Thursday (Europe/Rome)" in out
    assert "2031-01-02T06:30:00Z  Thu 2031-01-02 07:30:00 CET" in out
    assert r"echo \x1b[2J" in out


@pytest.mark.parametrize(
    "option", ["--from=tomorrow", "--from=9999-12-31", "--tz=Rome", "--count=0"]
)
def test_preview_refuses_bad_options(preview, option):
    code, out, err = preview("", option)
    assert (code, out) == (2, "")
    assert option.partition("=")[2] in err


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("0 0 * * fri-sun", ["01-03T00:00", "01-04T00:00", "01-05T00:00"]),
        ("0 0 * March Sunday", ["03-02T00:00", "03-09T00:00", "03-16T00:00"]),
        ("0 0 13 * 5", ["01-03T00:00", "01-10T00:00", "01-13T00:00"]),
        ("@every 90m", ["01-01T01:30", "01-01T03:00", "01-01T04:30"]),
        ("0 0 31 2 *", []),
        ("0 0 31 2 mon", ["02-03T00:00", "02-10T00:00", "02-17T00:00"]),
    ],
)
def test_spellings_of_a_schedule(times, fields, expected):
    assert times(f"{fields} x", "2031-01-01T00:00Z", 3) == expected


def test_a_random_range_is_spread_between_entries_and_equal_between_hosts(times):
    text = "".join(f"10~40 3 * * * job{n}\n" for n in range(20))
    minutes = [int(time[-2:]) for time in times(text, "2031-01-01", 1)]
    assert len(set(minutes)) > 5 and all(10 <= minute <= 40 for minute in minutes)
    assert minutes[:3] == [33, 32, 17]  # Another release must draw the same.


def test_when_the_clocks_go_forward_a_skipped_time_fires_at_the_change(times):
    rome = ("--tz", "Europe/Rome")
    assert times("30 2 * * * x", "2031-03-29T00:00Z", 3, *rome) == [
        "03-29T01:30",
        "03-30T01:00",
        "03-31T00:30",
    ]
    assert times("30 * * * * x", "2031-03-30T00:00Z", 2, *rome) == ["03-30T00:30", "03-30T01:30"]


def test_when_the_clocks_go_back_a_repeated_time_fires_once(times):
    daily, hourly = "CRON_TZ=Europe/Rome\n30 2 * * * x", "CRON_TZ=Europe/Rome\n30 * * * * x"
    assert times(daily, "2031-10-26T00:00Z", 2) == ["10-26T00:30", "10-27T01:30"]
    assert times(daily, "2031-10-26T01:10Z", 1) == ["10-27T01:30"]
    assert times(hourly, "2031-10-26T00:00Z", 3) == ["10-26T00:30", "10-26T01:30", "10-26T02:30"]


def test_a_doubled_backslash_does_not_rename_an_entry():
    assert names(r"@daily echo a\\b") == ["echo-af8950b32c"]


def test_a_day_field_that_starts_with_a_star_makes_both_count(times):
    assert times("0 0 */2 * mon x", "2030-01-01", 2) == ["01-07T00:00", "01-21T00:00"]
    assert times("0 0 1-31/2 * mon x", "2030-01-01", 2) == ["01-03T00:00", "01-05T00:00"]


def test_a_long_interval_under_a_zone_gets_a_warning():
    assert not read("@every 1d x").warnings + read("CRON_TZ=Asia/Tokyo\n@every 5s x").warnings
    assert "line 2: @every counts" in read("CRON_TZ=Asia/Tokyo\n@every 1d x").warnings[0]


@pytest.mark.parametrize(("redirect", "says"), [("<&-", "is closed"), ("0>>out", "cannot read")])
def test_preview_with_no_standard_input(fleet, redirect, says):
    process = fleet.spawn("a", "sh", "-c", f'exec "$0" preview - {redirect}', COORDINATOR)
    assert process.wait(60) == 2
    assert says in fleet.lines("a.log")[0]
