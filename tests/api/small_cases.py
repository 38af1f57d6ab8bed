"""A few generated cases on the fast path, as a program for compute-sanitizer to watch."""

from deep_ep_conformance import RankPool, Target, check_random_cases

if __name__ == "__main__":
    target = Target(
        "deep_ep_fast",
        "cuda",
        options={"backend": "fast", "timeout": 60},
        variables={"DEEP_EP_FAST_COPIES": ["bulk", "plain"]},
    )
    with RankPool(2, "cuda") as pool:
        ran = check_random_cases(pool, target, 30, max_tokens=24, shrinks=False)
        ran += check_random_cases(
            pool, target, 30, max_tokens=24, seed=3, shrinks=False, mode="low latency"
        )
    print(ran.total(), "cases passed")
