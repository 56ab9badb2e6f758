from pathlib import Path

import pytest

import mechattr as ma

FIXTURE = Path(__file__).parents[1] / "fixtures" / "citations-v1.json"


@pytest.mark.browser
def test_a_claim_leads_to_its_passage_and_back(open_page):
    cited = ma.Citations.load(FIXTURE)
    page, claim = open_page(ma.viz.citations(cited)), cited.claims[0]
    assert page.locator(".finding").text_content() == cited.finding
    page.locator(".answer a").first.press("Enter")
    assert claim.finding in page.locator(".chosen").text_content()
    page.locator(".chosen blockquote a").first.click()
    assert page.locator("mark.chosen").text_content() == claim.citations[0].text
    page.locator("mark.chosen + sup a").first.click()
    assert claim.text in page.locator(".chosen").text_content()
    assert page.locator("details:not([open])").count() == len(cited.documents) - 1
