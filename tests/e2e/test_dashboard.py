"""The dashboard in a real browser."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.http_servers import run_reverse_proxy
from tests.support.servers import Service, require_executable

HTML_PAYLOAD = '<img src=x onerror="alert(1)"></script><b>bold</b>'
LOCAL_URL_PREFIXES = ("http://127.0.0.1:", "data:", "blob:", "file:")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable("chromium"))


@pytest.fixture
def signed_out_page(browser):
    """A page that fails its test on a script error, a dialog, or a request to another host."""
    with browser.new_context() as context:
        page = context.new_page()
        page.console_errors = []
        violations = []

        def record_console_error(message):
            if message.type == "error":
                page.console_errors.append(message.text)

        def record_external_request(request):
            if not request.url.startswith(LOCAL_URL_PREFIXES):
                violations.append(request.url)

        page.on("console", record_console_error)
        page.on("request", record_external_request)
        page.on("pageerror", violations.append)
        page.on("dialog", violations.append)
        yield page
    assert violations == []


@pytest.fixture
def page(signed_out_page, service):
    sign_in(signed_out_page, service.sign_in_url)
    return signed_out_page


def sign_in(page, url):
    page.goto(url)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def fill_fields(page, values_by_label):
    for label, value in values_by_label.items():
        page.get_by_label(label, exact=True).fill(str(value))


def assert_plot_count(page, expected_count):
    expect(page.locator(".plot.js-plotly-plot")).to_have_count(expected_count)


def test_sweep_submission_scoring_comparison_and_report(
    page, service, client, completed_sweep, model_directory, corpus_file, tmp_path
):
    page.goto(f"{service.url}/#/new")
    page.get_by_text("More settings").click()
    fill_fields(page, {"Model": model_directory, "Name": HTML_PAYLOAD, "Steps": 5, "Context": 32})
    page.get_by_label("Budget").select_option("quick")
    page.get_by_label("Or upload files").set_input_files(corpus_file)
    page.get_by_role("button", name="Start sweep").click()
    expect(page.locator("#status")).to_have_text("succeeded")
    sweep = client.get(page.url.split("/")[-1])
    expect(page.locator("h1")).to_have_text(HTML_PAYLOAD)
    expect(page.get_by_role("heading", name="No usable layer")).to_be_visible()
    expect(page.locator("tbody .badge")).to_contain_text(
        [result.verdict for result in sweep.layers]
    )
    assert_plot_count(page, 6)
    assert download_file(page, "Loss rise as svg").read_bytes().startswith(b"<svg")
    assert download_file(page, "Mean KL as png").read_bytes().startswith(b"\x89PNG")
    report_path = download_file(page, "HTML report").rename(tmp_path / "report.html")

    page.get_by_role("link", name="Score text with it").click()
    page.get_by_label("Text", exact=True).fill(HTML_PAYLOAD)
    page.get_by_label("Allow a flagged layer").check()
    page.get_by_role("button", name="Score").click()
    expect(page.locator(".tokens")).to_have_text([HTML_PAYLOAD, HTML_PAYLOAD])
    expect(page.locator("#score")).to_contain_text(sweep.layers[0].verdict)
    page.locator(".tokens").first.press("ArrowRight")
    expect(page.locator(".token-details").first).to_contain_text(re.compile(r"PHi \d.*loss \d"))

    page.goto(f"{service.url}/#/compare/{sweep.id},{completed_sweep.id}")
    expect(page.locator(".legendtext").first).to_contain_text("<b>bold</b>")
    page.get_by_role("link", name="Queue").click()
    expect(page.locator("tbody")).to_contain_text("cpu")

    page.goto(report_path.as_uri())
    expect(page.locator("h1")).to_have_text(HTML_PAYLOAD)
    assert_plot_count(page, 6)
    assert page.console_errors == []


def test_front_page_shows_band_and_untested_layers(page, service, client, request_body):
    sweep = client.sweep(
        **request_body | {"steps": 100, "kl_weight": 0.01}, layers=[0, 2], limits=tiny.LOOSE_LIMITS
    )
    page.goto(service.url)
    page.get_by_label("Search").fill(request_body["model"])
    page.get_by_label("Band", exact=True).select_option("true")
    expect(page.locator(".band-row")).to_have_count(1)
    expect(page.locator(".band-row")).to_contain_text(
        f"Usable: 0\u20132 (1 untested inside) · use layer {sweep.recommended_layer}"
    )
    expect(page.locator(".strip .cell")).to_have_text(["✓", "", "✓"])
    page.get_by_label("Search").fill("no such model")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    assert page.console_errors == []


def test_sign_in_field_errors_cancel_and_retry(signed_out_page, tmp_path):
    page = signed_out_page
    with Service(tmp_path) as service:
        service.serve(workers=0)
        page.goto(service.url)
        for token, expected_text in (
            ("wrong", "not valid"),
            (service.run("token", "create", "member").stdout, "No layer has been judged"),
        ):
            page.get_by_label("Token").fill(token.strip())
            page.keyboard.press("Enter")
            expect(page.get_by_text(expected_text)).to_be_visible()
        page.get_by_role("link", name="New sweep").click()
        page.get_by_label("Model").fill("owner/model")
        page.get_by_label("Layers").fill("9-1")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Layers")).to_have_accessible_description(
            re.compile("rising range")
        )
        page.get_by_label("Layers").fill("1-9")
        page.keyboard.press("Enter")
        expect(page.get_by_text("No worker is running")).to_be_visible()
        for button_name, expected_status in (("Cancel", "cancelled"), ("Retry", "queued")):
            page.get_by_role("button", name=button_name).click()
            expect(page.locator("#status")).to_contain_text(expected_status)


def test_sign_in_url_does_not_store_or_leak_owner_token(signed_out_page, service):
    page = signed_out_page
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(f"{service.url}/?token=wrong")
    expect(page.get_by_text("not valid")).to_be_visible()
    sign_in(page, f"{service.sign_in_url}#/queue")
    assert page.url == f"{service.url}/#/queue"
    assert not any(service.token in request.headers.get("referer", "") for request in requests)
    storage = page.context.storage_state()
    assert storage["cookies"] == [] and service.token not in str(storage)
    page.reload()
    expect(page.locator("tbody").first).to_contain_text("cpu")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_dashboard_works_behind_proxy_with_path_prefix(
    signed_out_page, service, completed_sweep, tmp_path
):
    page = signed_out_page
    database_url = f"sqlite:///{service.home}/phisweep.sqlite"
    with (
        Service(tmp_path, database_url=database_url) as proxied_service,
        run_reverse_proxy("/app", proxied_service.url) as proxy,
    ):
        proxied_service.serve(workers=0, options=["--root-path", "/app/"])
        sign_in(page, f"{proxy.url}/app/?token={proxied_service.token}#/{completed_sweep.path}")
        assert page.url == f"{proxy.url}/app/#/{completed_sweep.path}"
        assert_plot_count(page, 6)
        csv_lines = download_file(page, "CSV").read_text().splitlines()
        assert len(csv_lines) == 1 + len(completed_sweep.layers)
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/bands")).to_be_visible()
    assert [
        request.path for request in proxy.requests if not request.path.startswith("/app/")
    ] == []


def test_difficulty_study_form_submits_and_shows_plots(page, service, completed_sweep, tmp_path):
    rows = [f"{text},{index % 4}" for index, text in enumerate(tiny.make_documents(24))]
    (tmp_path / "levels.csv").write_text("\n".join(["text,<b>level</b>", *rows]))
    page.goto(f"{service.url}/#/studies")
    page.get_by_label("New study").select_option("difficulty")
    page.get_by_text("More settings").click()
    page.get_by_label("Sweep", exact=True).select_option(completed_sweep.id)
    page.get_by_label("Allow a flagged layer").check()
    page.get_by_label("Texts", exact=True).set_input_files(tmp_path / "levels.csv")
    fill_fields(page, {"Layers": "0-1", "Name": HTML_PAYLOAD, "Label column": "<b>level</b>"})
    page.get_by_role("button", name="Start study").click()
    assert_plot_count(page, 2)
    expect(page.locator("h1")).to_have_text(HTML_PAYLOAD)
    expect(page.locator(".xtitle").first).to_have_text("<b>level</b>")
    expect(page.locator("tbody .badge")).to_contain_text(
        [result.verdict for result in completed_sweep.layers[:2]]
    )
    assert len(download_file(page, "CSV").read_text().splitlines()) == 49
    assert page.console_errors == []


def test_automata_complexity_and_selection_studies_show_plots(
    page, service, client, completed_sweep
):
    answers = [
        {"text": text, "group": index // 2, "correct": index % 2}
        for index, text in enumerate(tiny.make_documents(24))
    ]
    flagged_layer = {"layer": 0, "allow_flagged": True}
    for study, expected_heading in (
        (client.study("automata", architecture="lstm", steps=2, automata=20), "PHi against loss"),
        (
            client.study("complexity", completed_sweep.id, automata=20, **flagged_layer),
            "PHi by complexity",
        ),
        (
            client.study("selection", completed_sweep.id, answers, **flagged_layer),
            "On all 12 pairs",
        ),
    ):
        page.goto(f"{service.url}/#/{study.path}")
        expect(page.get_by_role("heading", name=expected_heading)).to_be_visible()
        assert_plot_count(page, 2)
        expect(page.get_by_text(study.result.finding.replace("`", ""))).to_be_visible()
    assert page.console_errors == []


def test_probe_page_shows_accuracy_plot_band_and_answers(
    page, service, client, request_body, long_model_directory
):
    client.sweep(**request_body | {"model": str(long_model_directory)}, layers=[1])
    page.goto(f"{service.url}/#/probes")
    page.get_by_text("More settings").click()
    sizes = {"Training tasks": 20, "Test tasks": 4, "Answered tasks": 2, "Tokens in an answer": 4}
    fill_fields(page, {"Model": long_model_directory, "Depths": 1} | sizes)
    page.get_by_role("button", name="Start probe").click()
    assert_plot_count(page, 2)
    expect(page.get_by_text("has no power")).to_be_visible()
    expect(page.locator(".strip .cell:not(.untested)")).to_have_count(1)
    page.get_by_label("Arm", exact=True).select_option("oracle_full")
    expect(page.locator(".answer").first).to_contain_text("Hint: the first step")
    expect(page.locator(".answer")).to_have_count(7)
    assert page.console_errors == []
