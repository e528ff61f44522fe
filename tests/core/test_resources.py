import pytest

from offerd.core.resources import Overdraft, cap, parse_resources, take
from offerd.errors import Invalid


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        (" cpus : 0.50 ; mem:2G ", "cpus:0.5;mem:2048"),
        ("mem:512Mi;disk:1TiB", "mem:512;disk:1048576"),
        ("cpus(eng):1;cpus:2;cpus(eng):0.25", "cpus(eng):1.25;cpus:2"),
        ("ports:[9,1-3,4-5]", "ports:[1-5,9-9]"),
        ("zones:{b, a};gpus:0", "zones:{a,b}"),
        ("cpus:2.0625", "cpus:2.063"),
        ('[{"name": "cpus", "type": "SCALAR", "scalar": {"value": 3}, "role": "a"}]', "cpus(a):3"),
    ],
)
def test_text_is_normalized(written, printed):
    assert str(parse_resources(written)) == printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpus:nan", "from 0 to"),
        ("cpus:inf", "from 0 to"),
        ("mem:-1G", "from 0 to"),
        ("cpus:0.0004", "rounds to nothing"),
        ("cpus=4", "NAME:VALUE"),
        ("cpus:4,mem:8", "separate resources with ';'"),
        ("cpu:4", "did you mean 'cpus'"),
        ("cpus:[1-2]", "must be a number"),
        ("ports:[9-1]", "must ascend"),
        ("cpus(a//b):1", "role 'a//b' is not valid"),
        ('[{"name": "cpus"}]', "lacks the key 'type'"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(Invalid, match=cause):
        parse_resources(text)


def test_an_overdraft_raises_and_without_removes_what_it_can():
    held, asked = parse_resources("cpus:1;ports:[1-5]"), parse_resources("cpus:1;ports:[4-6]")
    with pytest.raises(Overdraft):
        held - asked
    assert str(held.without(asked)) == "ports:[1-3]"


@pytest.mark.parametrize(
    ("available", "shape", "cut"),
    [
        ("cpus:4;ports:[10-11,20-29]", "cpus:1;ports:3", "cpus:1;ports:[10-11,20-20]"),
        ("cpus:4;ports:[10-20]", "cpus:1;ports:[15-15]", "cpus:1;ports:[15-15]"),
        ("cpus:4;cpus(a):1;cpus(a/b):1", "cpus:1.5", "cpus(a/b):1;cpus(a):0.5"),
        ("cpus:1;cpus(a):1", "cpus:2.001", None),
        ("cpus:4;ports:[10-11]", "cpus:1;ports:3", None),
    ],
)
def test_a_shape_is_cut_from_the_narrowest_reservation_and_the_lowest_ports(available, shape, cut):
    expected = cut and parse_resources(cut)
    assert take(parse_resources(available), parse_resources(shape)) == expected


def test_a_cap_cuts_one_resource_only():
    capped = cap(parse_resources("cpus:4;cpus(a):1;mem:64;ports:[1-2]"), "cpus", 2000)
    assert capped == parse_resources("cpus:1;cpus(a):1;mem:64;ports:[1-2]")
