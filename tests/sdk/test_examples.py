import hashlib

from tests.sdk.support import run_example


def test_checksums(running_cluster, tmp_path):
    names = [f"file {n}" for n in range(12)]
    for name in names:
        (tmp_path / name).write_text(name)
    result = run_example(running_cluster, "checksums", *names, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for name in names:
        digest = (tmp_path / f"{name}.sha256").read_text().split()[0]
        assert digest == hashlib.sha256(name.encode()).hexdigest()

    result = run_example(running_cluster, "checksums", "absent", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stdout.startswith("absent: failed on a1")


def test_one_per_host(running_cluster, tmp_path):
    running_cluster.start_agent("a2")
    ran = tmp_path / "ran"
    result = run_example(running_cluster, "one_per_host", "2", "sh", "-c", f"echo x >> '{ran}'")
    assert (result.returncode, result.stderr) == (0, "")
    lines = sorted(line.partition(" (")[0] for line in result.stdout.splitlines())
    assert lines == ["a1: finished", "a2: finished"]
    assert ran.read_text() == "x\nx\n"
