"""Answers the master's reads of files, off the event loop."""

import asyncio
from collections import deque

from offerd.errors import Invalid
from offerd.together import run_together
from offerd.v1.agent_pb2 import FileChunk, ReadFile
from offerd_agent.shipping.sandbox import list_files, read_piece
from offerd_agent.workdir import WorkDir, check_launch_id

_READERS = 2  # So that one long listing holds nobody else up.


class FileReads:
    """The reads of one stream. Each fetch asks one thing at a time, which bounds the queues."""

    def __init__(self, work_dir: WorkDir, news: asyncio.Event) -> None:
        self.ready: deque[FileChunk] = deque()
        self.asked: asyncio.Queue[ReadFile] = asyncio.Queue()
        self._work_dir = work_dir
        self._news = news

    async def run(self) -> None:
        await run_together(*(self._serve() for _ in range(_READERS)))

    async def _serve(self) -> None:
        while True:
            read = await self.asked.get()
            chunk = await asyncio.to_thread(self._answer, read)
            chunk.read_id = read.read_id
            self.ready.append(chunk)
            self._news.set()

    def _answer(self, read: ReadFile) -> FileChunk:
        try:
            sandbox = self._work_dir.sandbox(check_launch_id(read.launch_id))
            if read.patterns:
                return list_files(sandbox, read.patterns)
            return read_piece(sandbox, read.path, read.offset)
        except Invalid as error:
            return FileChunk(error=str(error))
        except OSError as error:
            return FileChunk(error=error.strerror or type(error).__name__)
