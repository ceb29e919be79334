"""The report's template. It is a module because Flower leaves HTML files out of an app."""

PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{{ name }} · fedpersonal</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
         max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
  h1 { font-size: 1.6rem; margin-bottom: 0; overflow-wrap: anywhere; }
  h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem; }
  .wide { overflow-x: auto; }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; min-width: 60%; }
  th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #e2e2e2; }
  td { white-space: nowrap; }
  thead th { border-bottom: 2px solid #1a1a1a; }
  tr > :first-child { text-align: left; padding-left: 0; }
  tbody th { font-weight: normal; overflow-wrap: anywhere; min-width: 6rem; }
  .note { color: #555; font-size: .9rem; margin: .4rem 0; overflow-wrap: anywhere; }
  .problem { border-left: 4px solid #D55E00; background: #fdf2ea; padding: .5rem .8rem; }
  .answer { border-left: 4px solid #0072B2; background: #eef6fb; padding: .1rem .8rem;
            margin: 1rem 0; overflow-wrap: anywhere; }
  .bar { background: linear-gradient(to left, #b3d7ec var(--bar), transparent 0); }
  .long { max-height: 32rem; overflow-y: auto; font-size: .9rem; }
  .long thead th { position: sticky; top: 0; background: #fff; }
  img { width: 100%; }
  .narrow { max-width: 32rem; }
  pre { background: #f5f5f5; padding: .8rem; font-size: .85rem; white-space: pre-wrap;
        overflow-wrap: anywhere; }
  @media (max-width: 30rem) {
    table { font-size: .85rem; }
    th, td { padding: .3rem .4rem; white-space: normal; }
  }
</style>
</head>
<body>
<h1>{{ name }}</h1>
{% if answer %}
<p class="note">A model for each user of {{ "the sites'" if hosted else "your" }} data, fitted by
fedpersonal on {{ manifest.started | replace("T", " at ") }}. The models are
{{ "at the sites" if hosted else "in models/selected/" }}.</p>
<div class="answer">{% for paragraph in answer %}<p>{{ paragraph }}</p>
{% endfor %}</div>
{% else %}
<p class="note">A fedpersonal run on {{ "your own data" if data else manifest.dataset }},
begun {{ manifest.started | replace("T", " ") }}. Seen users took part in training; unseen users
did not. users.csv holds every user's score.</p>
{% endif %}
{% if privacy %}<div class="answer">{% for paragraph in privacy %}<p>{{ paragraph }}</p>
{% endfor %}</div>{% endif %}
{% for problem in problems %}<p class="problem">{{ problem }}</p>{% endfor %}

{% for part in parts %}
<h2>{{ part.title }}</h2>
{% if part.address is defined %}
<img src="{{ part.address }}" alt="{{ part.title }}"{% if answer %} class="narrow"{% endif %}>
{% else %}
<div class="wide{{ ' long' if part.long }}"><table>
<thead><tr>{% for column in part.columns %}<th>{{ column }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in part.rows %}{% set bars = part.bars[loop.index0] if part.bars else none -%}
<tr><th>{{ row[0] }}</th>{% for entry in row[1:] %}<td
{%- if bars and bars[loop.index] %} class="bar"
style="--bar: {{ (100 * bars[loop.index]) | round }}%"{% endif %}>{{ entry }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% endif %}
<p class="note">{{ part.caption }}</p>
{% endfor %}

{% if data %}<h2>How the data was read</h2><pre>{{ data }}</pre>{% endif %}

<h2>How it was run</h2>
<p class="note">
{% for package, version in manifest.packages.items() %}{{ package }} {{ version }} · {% endfor %}
{% for key, value in manifest.layout.items() if value %}{{ key }} {{ value }} · {% endfor %}
data {{ (manifest.data_hash or "not known")[:12] }}
</p>
<p class="note">tables/ has each table as Markdown, CSV and LaTeX, and figures/ the PDFs
{{- ', once "fedpersonal report" has been run on the folder' if answer }}.</p>
<details><summary>Settings</summary><pre>{{ settings }}</pre></details>
</body>
</html>
"""
