"""Scores three small tasks with lm-evaluation-harness, and writes the scores and every response as JSON.

python harness_tasks.py MODEL_FOLDER SERVER_URL OUTPUT_FOLDER
"""

import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

# A country, its capital and two of its other cities. A small model knows some and not others.
COUNTRIES = [
    line.split(",")
    for line in """\
Australia,Canberra,Sydney,Melbourne
Belize,Belmopan,Dangriga,San Ignacio
Benin,Porto-Novo,Cotonou,Parakou
Brazil,Brasília,São Paulo,Rio de Janeiro
Cameroon,Yaoundé,Douala,Garoua
Canada,Ottawa,Toronto,Montreal
China,Beijing,Shanghai,Nanjing
Colombia,Bogotá,Medellín,Cali
Ecuador,Quito,Guayaquil,Cuenca
Egypt,Cairo,Alexandria,Luxor
France,Paris,Lyon,Marseille
Germany,Berlin,Munich,Hamburg
Ghana,Accra,Kumasi,Tamale
Iceland,Reykjavík,Akureyri,Selfoss
India,New Delhi,Mumbai,Kolkata
Italy,Rome,Milan,Naples
Japan,Tokyo,Osaka,Kyoto
Kazakhstan,Astana,Almaty,Shymkent
Kenya,Nairobi,Mombasa,Kisumu
Malawi,Lilongwe,Blantyre,Zomba
Morocco,Rabat,Casablanca,Marrakesh
Myanmar,Naypyidaw,Yangon,Mandalay
New Zealand,Wellington,Auckland,Christchurch
Nigeria,Abuja,Lagos,Kano
Pakistan,Islamabad,Karachi,Lahore
Poland,Warsaw,Kraków,Gdańsk
Scotland,Edinburgh,Glasgow,Aberdeen
Spain,Madrid,Barcelona,Seville
Switzerland,Bern,Zürich,Geneva
Tanzania,Dodoma,Dar es Salaam,Arusha
Turkey,Ankara,Istanbul,Izmir
Vietnam,Hanoi,Ho Chi Minh City,Da Nang""".splitlines()
]
PROSE = Path(__file__).parents[1] / "oracle/perplexity.txt"


def task(folder, name, documents, metrics, **settings):
    file = folder / f"{name}.jsonl"
    file.write_text("".join(json.dumps(document) + "\n" for document in documents))
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(folder / "datasets")},
        "test_split": "test",
        "metric_list": [{"metric": metric} for metric in metrics],
        **settings,
    }


def tasks(folder):
    countries = [{"country": country, "cities": cities} for country, *cities in COUNTRIES]
    return [
        task(
            folder,
            "choose_capital",
            countries,
            ["acc", "acc_norm"],
            output_type="multiple_choice",
            doc_to_text="The capital of {{country}} is",
            doc_to_choice="cities",
            doc_to_target=0,
        ),
        task(
            folder,
            "write_capital",
            countries,
            ["exact_match"],
            output_type="generate_until",
            doc_to_text="Capitals\nPeru: Lima\n{{country}}:",
            doc_to_target=" {{cities[0]}}",
            generation_kwargs={"until": ["\n", ","], "do_sample": False, "max_gen_toks": 8},
        ),
        task(
            folder,
            "read_prose",
            [{"text": text} for text in PROSE.read_text().split("\n\n")[:2]],
            ["word_perplexity"],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
    ]


def main():
    model, url, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    backends = {
        "hf": {"pretrained": model, "dtype": "float32"},
        "local-completions": {"model": model, "base_url": f"{url}/v1/completions"},
        "sglang-generate": {"model": model, "base_url": f"{url}/generate"},
    }
    for backend, arguments in backends.items():
        report = lm_eval.simple_evaluate(
            backend,
            arguments,
            tasks(folder),
            batch_size=16,
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_defaults=False),
        )
        responses = {
            name: [response for sample in samples for response in sample["filtered_resps"]]
            for name, samples in report["samples"].items()
        }
        (folder / f"{backend}.json").write_text(json.dumps({"scores": report["results"], **responses}))


if __name__ == "__main__":
    main()
