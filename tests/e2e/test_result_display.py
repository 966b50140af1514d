"""The CLI and the dashboard show weight details, prompt truncation and skipped rows."""

import pytest
from playwright.sync_api import expect, sync_playwright

from phi_common.resources import Sweep
from phisweep import display
from tests.support import tiny
from tests.support.servers import require_executable

WEIGHT_DETAILS = {
    "quantization": "nf4",
    "adapter": {"type": "LORA", "base_model": "owner/base", "base_revision": "0123456789"},
}
EXPECTED_PRECISION = "fp32, quantization nf4, LORA adapter on owner/base @0123456"
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def page(service):
    with service.make_http_client() as http, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_executable("chromium"))
        headers = {name: value for name, value in http.headers.items() if name == "authorization"}
        yield browser.new_page(extra_http_headers=headers)


@pytest.fixture
def quantized_sweep(completed_sweep):
    fields = completed_sweep.model_dump(mode="json")
    fields["provenance"]["model"] |= WEIGHT_DETAILS
    return fields


def test_cli_shows_quantization_and_adapter(quantized_sweep, capsys):
    display.print_job(Sweep.model_validate(quantized_sweep), as_json=False)
    assert EXPECTED_PRECISION in capsys.readouterr().out


def test_dashboard_shows_quantization_and_adapter(page, service, completed_sweep, quantized_sweep):
    page.route(
        f"**/v1/{completed_sweep.path}", lambda route: route.fulfill(json=quantized_sweep), times=1
    )
    page.goto(f"{service.url}/#/{completed_sweep.path}")
    expect(page.get_by_text(EXPECTED_PRECISION)).to_be_visible(timeout=TIMEOUT_MS)


def test_cli_shows_unseen_prompt_tokens(client, completed_sweep, capsys):
    texts = ["one", {"prompt": " of" * 100, "text": " of" * 4}]
    scoring = client.wait(
        client.submit_scoring(completed_sweep.id, texts, layer=1, allow_flagged=True)
    )
    display.print_job(scoring, as_json=False)
    *_, truncated_row, summary = capsys.readouterr().out.splitlines()
    assert "73" in truncated_row.split() and "73 prompt tokens were not seen" in summary


def test_dashboard_shows_unseen_prompt_tokens(page, service, completed_sweep):
    page.goto(f"{service.url}/#/score/{completed_sweep.id}")
    page.get_by_label("Prompt", exact=True).fill(" of" * 100)
    page.get_by_label("Text", exact=True).fill(" of" * 4)
    page.get_by_label("Allow a flagged layer").check()
    page.get_by_role("button", name="Score").click()
    expect(page.get_by_text("The first 73 prompt tokens")).to_be_visible(timeout=TIMEOUT_MS)


def test_dashboard_reports_skipped_rows_and_keeps_row_indices(
    page, service, client, long_model_directory, tmp_path
):
    rows = [f"{text},{index % 2}" for index, text in enumerate(tiny.make_documents(20))]
    (tmp_path / "labelled.csv").write_text("\n".join(["text,label", ",", *rows]))
    page.goto(f"{service.url}/#/probes")
    page.get_by_label("Model", exact=True).fill(str(long_model_directory))
    page.get_by_label("Or your own labelled texts").set_input_files(tmp_path / "labelled.csv")
    page.get_by_role("button", name="Start probe").click()
    expected = "Skipped 1 row with no text: labelled.csv, line 2 (row_index 0)."
    expect(page.get_by_text(expected)).to_be_visible(timeout=TIMEOUT_MS)
    probe = client.wait(client.job(page.url.split("/")[-1]))
    assert client.export(probe, "csv").splitlines()[1].startswith(b'1,"labelled.csv"')
