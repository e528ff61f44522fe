import sys

import pytest

from offerd.client.blocking import Client
from offerd.client.output import transcribe
from offerd.core.command import Command
from offerd.errors import Invalid, NotFound
from offerd.views import Output


def test_run_gathers_output_in_the_order_of_the_tasks(client):
    command = Command(("sh", "-c", "echo $WORD$OFFERD_TASK_INDEX; echo x >&2"), env={"WORD": "n"})
    result = client.run(command, count=12, cpus=0.25, mem="64M")
    assert result.stdout.split() == [b"n%d" % index for index in range(12)]
    assert (result.stderr, result.exit_code, result.progress.finished) == (b"x\n" * 12, 0, 12)


def test_large_output_arrives_whole(client):
    write = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 80_000)"
    assert client.run([sys.executable, "-c", write]).stdout == bytes(range(256)) * 80_000


def test_a_job_killed_before_it_starts_has_failed(client):
    job_id = client.submit(["true"], cpus=99)
    assert client.progress(job_id).exit_code is None
    assert client.kill(job_id).tasks == 1
    assert client.wait(job_id).exit_code == 1
    assert [
        piece for piece in client.logs(job_id, follow=True) if piece.stdout or piece.error
    ] == []


def test_errors_have_their_types(client):
    with pytest.raises(NotFound):
        client.wait("nope")
    with pytest.raises(Invalid, match="list of words"):
        client.submit(5)
    with pytest.raises(Invalid, match="UTF-8"):
        client.tasks("\udcff")


def test_streams_go_on_after_the_master_of_the_last_one_has_gone(cluster):
    cluster.start_master()
    cluster.start_agent()
    outages = []
    with Client(cluster.connection_file, on_outage=outages.append) as client:
        job_id = client.submit(["true"])
        assert client.wait(job_id).finished == 1
        cluster.master.kill()
        cluster.master.wait()
        cluster.start_master()
        assert (client.wait(job_id).finished, outages) == (1, [])


def test_a_transcript_is_bounded():
    pieces = [Output("j.1", b"abc", b""), Output("j.0", b"d", b"ef"), Output("j.1", b"g", b"")]
    kept = [(each.stdout, each.stderr, each.truncated) for each in transcribe(pieces, 5)]
    assert kept == [(b"d", b"e", True), (b"abc", b"", True)]
    assert not any(each.truncated for each in transcribe(pieces, 7))
