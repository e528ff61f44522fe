import hashlib
import subprocess
import sys

from tests.live import PATIENCE_SECONDS, ROOT


def run_example(cluster, name, *arguments, cwd=None):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    return subprocess.run(
        command, env=cluster.env, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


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
