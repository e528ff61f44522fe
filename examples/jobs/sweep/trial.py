"""One trial: descend into a narrow valley, with the settings that the task's index picks."""

import os

rate_step, momentum_step = divmod(int(os.environ["OFFERD_TASK_INDEX"]), 20)
rate, momentum = (rate_step + 1) / 500, momentum_step / 20

x, y, dx, dy = 1.0, 1.0, 0.0, 0.0
for _ in range(int(os.environ["STEPS"])):
    dx, dy = momentum * dx - rate * x, momentum * dy - rate * 25 * y
    x, y = x + dx, y + dy

with open("result.csv", "w") as result:  # noqa: PTH123
    print(rate, momentum, (x * x + 25 * y * y) / 2, sep=",", file=result)
