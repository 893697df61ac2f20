# Runs in the sandbox, which provides the inputs `region` and `products`, and the agent `ask_analyst`.
# ruff: noqa: F704, F821
import asyncio

trends = await asyncio.gather(
    *[ask_analyst(f"How did {product} claims change in the {region}?") for product in products]
)

# The last expression is the task's XCom.
{"region": region, "trends": dict(zip(products, trends, strict=True))}
