"""A graph in program order: a row for each node, and beside the rows a track for each value in use."""

import heapq

from torch import fx

from fxpasses.analysis.cost.fusion import is_library_call
from fxpasses.analysis.graph.nodes import graph_of
from fxpasses.analysis.graph.transfers import transfer_at

from .listing import rows_of
from .picture import COLOURS, Picture, escaped

_ROW, _TRACK, _LETTER = 18, 11, 7.3
# A value that is used further on, or that finds no free track, is known by its name alone.
_LONGEST_EDGE, _MOST_TRACKS = 48, 14
_LONGEST_CALL = 60


def draw(
    graph: fx.Graph | fx.GraphModule, *, around: fx.Node | str | None = None, radius: int = 2
) -> Picture:
    """Draws a graph in program order. The picture shows in a notebook, and has `svg` and `save(path)`.

    Args:
        graph: Any FX graph.
        around: A node, or its name, to draw with its neighbours only.
        radius: How many edges from that node to go.
    """
    graph = graph_of(graph)
    rows = dict(zip(graph.nodes, rows_of(graph), strict=True))
    centre = next((node for node in rows if around in (node, node.name)), None)
    if around is not None and centre is None:
        raise ValueError(f"the graph has no node {str(around)!r}")
    nodes = sorted(_neighbourhood(centre, radius)) if centre else list(rows)
    places = {node: index for index, node in enumerate(_with_inputs_at_their_first_use(nodes))}
    tracks, edges = _tracks(places)
    left = 22 + _TRACK * max(tracks.values(), default=0)
    calls = {
        n: c if len(c := rows[n].call) <= _LONGEST_CALL else c[: _LONGEST_CALL - 1] + "…" for n in places
    }
    facts_at = left + round(_LETTER * (max(map(len, calls.values()), default=0) + 2))
    parts = [
        f'<path d="{"".join(edges)}" fill="none" stroke="currentColor" opacity=".45"/>',
        '<g font-family="monospace">',
    ]
    for node, place in places.items():
        y, transfer = _y(place), transfer_at(node)
        colour = COLOURS[transfer.direction if transfer else "kernel" if is_library_call(node) else "wait"]
        weight = ' font-weight="bold"' if node is centre or colour != COLOURS["wait"] else ""
        stripe = (
            f'<rect y="{y - 9}" width="100%" height="{_ROW}" opacity="{0.18 if node is centre else 0.04}"/>'
        )
        parts.append(
            f"{stripe * (place % 2 == 1 or node is centre)}"
            f'<circle cx="{_x(tracks[node])}" cy="{y}" r="4" fill="{colour}"/>'
            f'<text x="{left}" y="{y + 4}"{weight}>{escaped(calls[node])}</text>'
            f'<text x="{facts_at}" y="{y + 4}" opacity=".7">{escaped(rows[node].facts)}</text>'
        )
    width = facts_at + round(_LETTER * max((len(rows[node].facts) for node in places), default=0)) + 8
    return Picture(width, _ROW * len(places) + 6, "".join(parts) + "</g>")


def _neighbourhood(centre: fx.Node, radius: int) -> set[fx.Node]:
    found, rim = {centre}, {centre}
    while rim and (radius := radius - 1) >= 0:
        rim = {other for node in rim for other in (*node.all_input_nodes, *node.users)} - found
        found |= rim
    return found


def _with_inputs_at_their_first_use(nodes: list[fx.Node]) -> list[fx.Node]:
    """Or hundreds of weights would come first, each with an edge that runs off the screen."""
    shown, order = set(nodes), list[fx.Node]()
    for node in nodes:
        if node.op != "placeholder" or shown.isdisjoint(node.users):
            order += [*(n for n in node.all_input_nodes if n.op == "placeholder" and n in shown), node]
    return list(dict.fromkeys(order))


def _tracks(places: dict[fx.Node, int]) -> tuple[dict[fx.Node, int], list[str]]:
    free, busy = list(range(_MOST_TRACKS)), list[tuple[int, int]]()
    tracks, readers = {}, {}
    for node, place in places.items():
        while busy and busy[0][0] <= place:
            heapq.heappush(free, heapq.heappop(busy)[1])
        tracks[node] = free[0] if free else _MOST_TRACKS
        near = [user for user in node.users if 0 < places.get(user, -1) - place <= _reach(user)]
        if near and free:
            readers[node] = near
            heapq.heappush(busy, (max(map(places.__getitem__, near)), heapq.heappop(free)))
    edges = [
        f"M{_x(tracks[node])} {_y(places[node])}V{_y(places[user]) - 9}"
        f"Q{_x(tracks[node])} {_y(places[user])} {_x(tracks[user])} {_y(places[user])}"
        for node, near in readers.items()
        for user in near
    ]
    return tracks, edges


def _reach(user: fx.Node) -> int:
    # A training graph returns all that it saves for backward, which would take every track.
    return _LONGEST_EDGE // 8 if user.op == "output" else _LONGEST_EDGE


def _x(track: int) -> int:
    return 10 + _TRACK * track


def _y(place: int) -> int:
    return 12 + _ROW * place
