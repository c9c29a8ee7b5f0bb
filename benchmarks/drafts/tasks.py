"""The prompts of `benchmarks.drafts`, by the kind of task."""

_CODE = """\
def summarize(samples, trim=0.1):
    samples = sorted(samples)
    n = len(samples)
    if n == 0:
        raise ValueError("there are no samples to summarize")

    # Leave out the same number of samples at each end
    dropped = int(n * trim)
    kept = samples[dropped : n - dropped]
    mean = sum(kept) / len(kept)

    # The median of an even number of samples lies between the middle two
    if n % 2 == 1:
        median = samples[n // 2]
    else:
        median = (samples[n // 2 - 1] + samples[n // 2]) / 2

    # The spread counts every sample, including those that were left out
    squares = [(sample - mean) ** 2 for sample in samples]
    spread = (sum(squares) / n) ** 0.5
    return {"mean": mean, "median": median, "spread": spread}
"""
_MISSPELT = (
    "A member may borrow up to three tools at a time from teh workshop, for at most fourteen days. "
    "Before a tool leaves teh building, a volunteer notes its condition in teh register, and the "
    "member signs the entry. Tools that need fuel or a blade are lent only to those who have been "
    "shown how to use them. A member who returns a tool late pays one pound for each day, and may "
    "borrow nothing else until that is paid. Ordinary wear costs nothing, but a tool that is lost, "
    "or broken through carelessness, must be replaced with one of the same quality. The committee "
    "may change these rules at any meeting, provided that it tells the members a month before the "
    "change takes effect."
)
_AGREEMENT = """\
GARDEN TENANCY AGREEMENT

1. Definitions.

"Association" shall mean the society that manages the Site on behalf of the owner of the land, and
any person whom its committee has appointed in writing to act for it.

"Tenant" shall mean the individual, or the household, to whom a Plot is let under this Agreement,
for as long as the Rent has been paid.

"Site" shall mean all of the land inside the boundary fence, including but not limited to the
paths, the water tanks, the shared sheds and the parking area.

"Plot" shall mean the part of the Site that is marked with the Tenant's number on the plan kept by
the Association, together with half of the width of each path that borders it.

"Structure" shall mean any shed, greenhouse, frame, fence or pond that stands on a Plot for more
than thirty days, whether or not it is fixed to the ground.

"Season" shall mean the twelve months that begin on the first of October of each year.

"Rent" shall mean the sum that the annual meeting of the Association has set for a Season, including
the charge for water, but not including any deposit for keys.

"Cultivation" shall mean the growing of vegetables, fruit, herbs or flowers for the use of the
Tenant's own household. For the purposes of this definition, ground that is covered in order to
clear it of weeds counts as being under Cultivation for no more than one Season.

2. Use of the Plot.

The Tenant shall keep at least three quarters of the Plot under Cultivation, and shall not sell its
produce, sublet it, or keep animals on it. No Structure may be higher than two metres, or be put up
without the written consent of the Association. Hoses may be used to fill barrels, but shall not be
left running while the Tenant is away from the Site.

3. Ending the Tenancy.

The Tenant may end this Agreement at any time by returning the keys. The Association may end it, on
giving one month's notice, if the Rent is more than forty days late, or if the Plot has not been
under Cultivation for three months after a written warning. When the Agreement ends, the Tenant
shall remove every Structure that the next Tenant does not wish to keep, and no part of the Rent
shall be paid back.
"""
_ORDERS = """\
1041,Amara Okafor,Leeds,2,19.90
1042,Jonas Lindqvist,Malmo,1,54.00
1043,Mei Tanaka,Osaka,5,7.25
1044,Pedro Alves,Porto,3,12.40
"""

TASKS = {
    "chat": [
        "Why do leaves change colour in autumn?",
        "Plan a weekend in Edinburgh for two people.",
        "Write a short story about a ferryman.",
    ],
    "code": [
        "Write a Python class for a priority queue, with comments.",
        "Write a C function that inserts a node into a binary search tree.",
    ],
    "edit": [
        f"Rename the variable n to count, and give the whole code:\n{_CODE}",
        f"Correct the spelling, and give the whole text:\n{_MISSPELT}",
    ],
    "document": [
        f"{_AGREEMENT}\nSummarize this.",
        f"{_AGREEMENT}\nGive each defined term and its definition, as JSON.",
    ],
    "no-lookup": ["Write down whatever words come to mind."],
    "other": [
        f"Turn these orders into a Markdown table, with a heading for each column:\n{_ORDERS}",
        "A tank holds 240 litres, and loses 15 an hour. When is it a quarter full? Show each step.",
        "Write a polite email that asks a landlord to repair a radiator.",
    ],
}
