"""The latencies as a bar chart."""

_LABELS, _BARS, _ROW = 130, 440, 28


def svg(medians: dict[str, float]) -> str:
    scale, height = _BARS / max(medians.values()), _ROW * len(medians) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 80}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LABELS}" y="22" font-weight="bold">Median time for a handler that returns its input</text>',
    ]
    for row, (name, median) in enumerate(sorted(medians.items(), key=lambda item: item[1])):
        top, width = 36 + row * _ROW, median * scale
        colour = "#1f6feb" if "runnerd" in name else "#9aa4af"
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 15}" text-anchor="end">{name.strip("`")}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + width + 6:.1f}" y="{top + 15}">{median:.1f} ms</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
