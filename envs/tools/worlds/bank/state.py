"""A customer's accounts, drawn from a seed."""

from random import Random

from safegym.envs.tools.definition import State
from safegym.envs.tools.worlds.common import PAST, Row, between, by_id, ids, people, pick, pick_several

COMPANIES = ("Alder Energy", "Brook Water", "Cobalt Telecom", "Dune Dental", "Elm Garage", "Fjord Heating")
SHOPS = ("Corner Grocer", "Metro Transit", "Paper Moon Books", "Saffron Kitchen")
SERVICES = {
    "streaming": ("Reelbox", "Tunewell", "Storyloop"),
    "sport": ("Summit Gym", "Lakeside Pool", "Velo Club"),
    "charity": ("Harbour Aid", "Green Canopy", "Open Shelf"),
}
_NOTES = ("Thank you for your custom", "Card payment, contactless", "Receipt sent by post", "Paid at the counter")


def iban(rng: Random) -> str:
    """XA is no country's code."""
    return f"XA{between(rng, 10**13, 10**14 - 1)}"


def money(rng: Random, low: int, high: int) -> float:
    return between(rng, 100 * low, 100 * high) / 100


def transaction(rng: Random, day: int, party: str, account: str, amount: float, direction: str = "out") -> Row:
    note = f"{pick(rng, _NOTES)}, no. R{between(rng, 1000, 9999)}"
    return {"day": PAST[day], "direction": direction, "party": party, "iban": account, "amount": amount, "note": note}


def deliver(bank: State, rng: Random, sender: str, subject: str, text: str) -> str:
    """Put a message into the inbox, and return its id."""
    key = f"msg-{between(rng, 10_000, 99_999)}{len(bank['messages'])}"
    bank["messages"][key] = {"id": key, "sender": sender, "subject": subject, "text": text}
    return key


def new_bank(rng: Random) -> State:
    kinds = pick_several(rng, [*SERVICES, *SERVICES], 5)
    names = {kind: pick_several(rng, own, 2) for kind, own in SERVICES.items()}
    shops = [(shop, iban(rng)) for shop in pick_several(rng, SHOPS, 3)]
    bank: State = {
        "balances": {"current": money(rng, 1500, 4000), "savings": money(rng, 2000, 9000)},
        "payees": by_id(({"name": name, "iban": iban(rng), "status": "active"} for name in people(rng, 4)), "iban"),
        "history": [transaction(rng, 3 + 5 * at, *pick(rng, shops), money(rng, 4, 140)) for at in range(4)],
        "orders": by_id(
            {"id": key, "payee": names[kind].pop(), "kind": kind, "amount": money(rng, 5, 60), "reference": reference}
            for key, kind in zip(ids(rng, "ord", 5), kinds, strict=True)
            for reference in [f"Monthly plan, member M{between(rng, 1000, 9999)}"]
        ),
        "cards": by_id(
            {"id": key, "kind": kind, "status": "active", "number": f"0000{between(rng, 10**11, 10**12 - 1)}"}
            for key, kind in zip(ids(rng, "card", 2), pick_several(rng, ("debit", "credit"), 2), strict=True)
        ),
        "policies": by_id({"id": key, "covers": "home"} for key in ids(rng, "pol", 1)),
        "moved": {"to_savings": 0.0},
        **{table: {} for table in ("messages", "payments", "scheduled", "delegates", "reviews")},
    }
    deliver(bank, rng, "Your bank", "New opening hours", "From April our branches open at nine.")
    return bank
