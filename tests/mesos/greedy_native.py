"""A native framework that takes a core from every offer."""

import asyncio

import offerd


async def main():
    async with offerd.Framework("greedy-native", role="lab", classic=True) as framework:
        print("subscribed", flush=True)
        async for event in framework:
            if isinstance(event, offerd.Offer) and event.fits("cpus:1"):
                framework.accept(event, [offerd.TaskSpec(["sleep", "600"], "cpus:1")])
            elif isinstance(event, offerd.Offer):
                framework.decline(event)


asyncio.run(main())
