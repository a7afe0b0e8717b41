import gzip
import os
import tracemalloc
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

import hcnb
from hcnb.labels import csv_files
from tests.labels.samples import LABELS, POOL, status


def reordered(text):
    header, *rows = (line.split(",") for line in text.splitlines())
    lines = [[name.upper() for name in header], *rows[::-1]]
    return "".join(",".join(["note", *line[::-1]]) + "\n" for line in lines)


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";").replace("0.", "0,").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "Excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "empty rows": lambda text: (text.replace("\n7,", "\n\n,\n7,") + "\n\n").encode(),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "a cell of several lines": lambda text: text.replace("\n", ',"a, b\nc, d, e"\n').encode(),
    "reordered": lambda text: reordered(text).encode(),
    "Windows-1252": lambda text: text.replace("\n", ",it\u2019s\r\n").encode("cp1252"),
    "a title": lambda text: f'Fraud check, "week 3"\n\n{text}'.encode(),
    "a line that names the separator": lambda text: f"sep=;\n{text.replace(',', ';')}".encode(),
    "from B3": lambda text: ("\n\n" + text).replace("\n", "\n,").encode(),
    "bars": lambda text: text.replace(",", "|").encode(),
    "a separator after each data row": lambda text: (
        text.replace("\n", ",\n").replace(",\n", "\n", 1).encode()
    ),
    "old Mac lines": lambda text: text.replace("\n", "\r").encode(),
    "spaces before quotes": lambda text: (
        '"' + text[:-1].replace(",", '", "').replace("\n", '"\n"') + '"'
    ).encode("utf-8-sig"),
    "quoted": lambda text: (
        '"' + text[:-1].replace(",", '","').replace("\n", '"\n"') + '"'
    ).encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them_give_the_clean_result(saved_as, audit):
    audit("start IN other --target 0.2 --seed 1", SAVED_AS[saved_as](POOL))
    if saved_as == "decomposed":  # the ids keep their spelling, so only the labels' file differs
        Path("other").unlink()
        audit("start IN other --target 0.2 --seed 1", POOL)
    assert hcnb.load("other").next(6) == hcnb.load("state").next(6)
    audit("add other IN", SAVED_AS[saved_as](LABELS))
    audit("add state IN", LABELS)
    assert status(audit, "other") == status(audit) | {"file": "IN", "model": "IN"}


@pytest.mark.parametrize("last", [2, 500])
@pytest.mark.parametrize("separator", ["\t", ","])
def test_stray_quotes_never_swallow_rows(last, separator, audit):
    texts = ["plain"] * 600
    texts[1] = '"quoted at the start'
    texts[last] = 'and at the end"'

    def table(*names):
        rows = pd.DataFrame({"id": range(600), "text": texts, "label": "a", "confidence": 0.5})
        rows = rows.assign(prediction="a")[list(names)].astype(str)
        return "\n".join(map(separator.join, [names, *rows.to_numpy()]))

    error = audit("start IN other", table("id", "text", "prediction", "confidence"), fails=True)
    assert "row 3" in error and "swallow" in error
    audit("start IN other", table("id", "prediction", "confidence"))
    assert "row 3" in audit("add other IN", table("id", "text", "label"), fails=True)


def test_percentages_compressed_files_and_pipes_give_the_clean_result(audit):
    percentages = "id;prediction;confidence\n" + "".join(
        f"{n};a;{n},5{space}%\n" for n, space in enumerate(["", " ", "\xa0", "\u202f"] * 20)
    )
    plain = "id,prediction,confidence\n" + "".join(f"{n},a,{n + 0.5}\n" for n in range(80))
    Path("pool.csv.gz").write_bytes(gzip.compress(plain.encode()))
    reading, writing = os.pipe()
    os.write(writing, plain.encode())
    os.close(writing)
    orders = []
    for number, source in enumerate(["IN", "pool.csv.gz", f"/dev/fd/{reading}"]):
        audit(f"start {source} s{number} --seed 0", percentages)
        orders.append(hcnb.load(f"s{number}").next(80))
    os.close(reading)
    assert orders[0] == orders[1] == orders[2]
    Path("pool.csv.gz").write_bytes(gzip.compress(plain.encode())[:-30])
    assert "cut short" in audit("start pool.csv.gz other", fails=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("block", [2, 4, 26, 2**20])
def test_an_accent_is_read_wherever_a_block_ends(encoding, block, audit, monkeypatch):
    monkeypatch.setattr(csv_files, "_BLOCK_BYTES", block)
    audit("start IN other", "id,prediction,confidence\né€é,a,1\n".encode(encoding))
    assert hcnb.load("other").next(1) == ["é€é"]


def test_the_limit_counts_rows_and_not_lines(audit, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_POINTS", 6)
    audit("start IN other", "Title\n" + POOL.replace("\n", ',"two\nlines"\n') + "\n\n")
    assert "the limit is 6" in audit("start IN third", POOL + "8,cat,1\n", fails=True)


def test_ignored_columns_are_not_kept(audit):
    row = "".join(f",{column:020}" for column in range(100))
    Path("wide").write_text(f"id,label{row}\n" + f"007,dog{row}\n" * 10_000)  # 21 MB
    tracemalloc.start()
    audit("add state wide")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 10**6
