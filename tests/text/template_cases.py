"""Snippets of Jinja, each of which must give what jinja2 gives: the same text, or an error."""
# ruff: noqa: E501, SIM905

VARIABLES = {
    "s": " Größe naïve ΟΔΟΣ 世界 😀\u00a0",
    "words": ["pear", "Apple", "fig", "apple", "Fig"],
    "numbers": [3, 1, 2, 10, -4],
    "d": {"zeta": 1, "alpha": [1.0, None, True], "Mid": {"items": "x", "update": "y"}, "": {}},
    "people": [
        {"name": "Bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "Cy", "age": 30, "pet": {"kind": "Cat"}},
    ],
    "tree": [{"n": 1, "c": [{"n": 2, "c": [{"n": 3}]}, {"n": 4}]}, {"n": 5}],
    "nothing": None,
    "huge": 18446744073709551615,
    "odd": "a'b\"c\\d\n\t\r\b\f\x00\x1f\x7f\x85\u2028\u200b<&>é😀",
    "floats": [
        0.0,
        -0.0,
        1.5,
        1e15,
        1e16,
        1e-4,
        1e-5,
        0.1,
        1 / 3,
        1.7976931348623157e308,
        5e-324,
        123456.789,
    ],
}

# Each is tried in every form of ON_EVERY_VALUE, and every pair with each of BETWEEN_VALUES.
VALUES = (
    "missing none true false 0 7 (-3) 2.5 (-0.5) '' 'aB' '12' [] [1,'a'] [2,1] (1,2) {} {'a':1} ('<'|safe)"
).split()

BETWEEN_VALUES = [
    "+",
    "-",
    "*",
    "/",
    "//",
    "~",
    "==",
    "!=",
    "<",
    "<=",
    ">",
    ">=",
    "in",
    "not in",
    "and",
    "or",
]

ON_EVERY_VALUE = [
    *(
        f"v is {name}"
        for name in """defined undefined none string mapping boolean integer float number true false iterable
        sequence callable lower upper escaped odd even divisibleby(7) sameas(none) eq(7) ne(7) lt(1) le(7) gt(1)
        ge(7) in([7,''])""".split()
    ),
    *(
        f"v|{name}"
        for name in """string safe e forceescape trim lower upper capitalize title tojson length list first last
        join join('-') int int(9) float abs round default('x') d('x',true) sort dictsort min max sum center(6)
        wordcount items|list unique|list select|list reject|list map('string')|list reverse|list batch(1)|list
        slice(2)|list replace('a','b') attr('a') tojson(indent=1)""".split()
    ),
    *"v [v] -v +v v.a v['a'] v[0] v[-1] v[1:] v[::-1] v.a.b v() v%2 7%v '%s'%v '{}'.format(v)".split(),
    *"v.get('a') v.strip() v.items()|list dict(v) range(v)|list 'abc'[v] 'abc'[v:] {v:1}|tojson".split(),
    "not v",
    "'y' if v",
]

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 2 ** 64, 7 // -2, -7 % 3, 7.5 % -2, -7.5 // 2
1 < 2 < 3, 1 < 3 < 2, not 1 == 2, not none is none, 'a' ~ 1 * 2, -1|abs, 1 if 0 else 2 if 0 else 3
1_000, 0x1F, 0o17, 0b11, 1e3, 1.5E-7, 1_0.2_5, huge, huge + 1, huge|tojson
floats, floats|tojson, 0.1 + 0.2, 1e22, floats[9] * 10, (floats[9] * -10)|tojson, (floats[0] * (floats[9] * 10))|tojson
'a' "b" 'c', '\n\t\\\'\"\x41\u00e9\U0001F600\101\0', "}} %} {{"
(), (1,), [1, 2,], {'a': {'b': {}}}, {1: 2, 1.0: 3, (1, 2): 4,}, True, None
[odd], ["it's"], ['"'], [s], d, d.items(), d.keys(), d.values()
d.zeta, d['alpha'].0, [[1, [2, 3]]].0.1.1, d.Mid['items'], d.Mid.update, d.Mid['update'], d.nope, d.alpha[9]
d.Mid.items is callable, d['items'] is defined, d['items']['type'] is defined, d.__class__, 'x'._y
d.get('zeta'), d.get('no'), d.get('no', 5), d.copy() == d, 'zeta' in d.keys(), d.keys()|length
d.keys()[0], (d.keys()|list)[0], d.keys() is sequence, d.keys() == d.keys(), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
d.pop('zeta')
d.update({'a': 1})
numbers.append(1)
numbers.sort()
numbers.index(2), numbers.count(1), numbers.copy(), (1, 2).index(2)
numbers.index(99)
numbers[1:-1], numbers[::2], numbers[::-2], numbers[-99:99], numbers[3:1], numbers[3:0:-1], numbers[:none]
numbers[::0]
s[3], s[-2], s[2:9], s[::-1], s[-4::-3], s|length, s|first, s|last, s|list, s|reverse
s.upper(), s.lower(), s.title(), s.capitalize(), s|title, 'ßa ﬁb İ ǆ'.title(), 'İﬁ'.lower(), 'ŉﬁ'.upper()
"o'neil mc-x (ab) a_b 1st"|title, "o'neil mc-x (ab) a_b 1st".title(), s|wordcount
s.strip(), s.lstrip(), s.rstrip(), s.strip(' G😀\u00a0'), 'éè'.strip('è'), s.strip(''), s|trim(' '), '\x1c\x85x'|trim
s.split(), s.split(' '), s.split(none, 1), s.rsplit(none, 1), s.rsplit(' ', 2), s.split(maxsplit=0), ''.split(',')
'a</think>b</think>c'.split('</think>')[-1], 'aaa'.rsplit('aa'), '  '.split()
s.split('')
odd.splitlines(), 'a\r\nb\n\n'.splitlines(true), ''.splitlines()
s.partition('ö'), s.rpartition(' '), s.partition('#'), s.rpartition('#')
s.startswith(' G'), s.startswith(('x', ' ')), s.endswith('e', 0, 6), s.startswith('ö', 3), s.endswith(())
s.startswith(['x'])
s.find('e'), s.rfind('e'), s.find('e', 6), s.find('e', -14, -2), s.find('#'), s.index('界'), s.count('e'), s.count('')
s.rindex('#')
s.replace('e', 'É'), s.replace('', '.'), s.replace(' ', '', 2), ''.replace('', 'x'), s|replace('e', 1, 1)
s.removeprefix(' Grö'), s.removesuffix('\u00a0'), s.removeprefix('x'), ', '.join(words), '-'.join('äb')
', '.join(numbers)
'é'.ljust(3, '.'), 'é'.rjust(3), 'é'.center(4, '世'), 'éa'.center(5, '.'), '-7'.zfill(5), 'ab' * 3, 2 * [1]
'12'.isdigit(), '1a'.isalnum(), 'é'.isalpha(), ' \n'.isspace(), ''.isspace(), 'a1'.islower(), 'Ab'.isupper()
'%s %r %d %5d|%-5d|%05d %+d %x %#X %o %%' % ('a', 'b', 2.9, 1, 2, -3, 4, 255, 255, 8)
'%.2f %e %g %10.3f %.2s %5s|%-5s| %.3d' % (2.675, 12345.678, 1e-5, -1.5, 'éàü', 'é', 'é', 7)
'%(a)s %(b)03d' % {'a': 1, 'b': 2}, '%s-%s'|format(1, none), '%(x)s'|format(x=[1])
'%s %s' % (1,)
'%s' % (1, 2)
'%d' % 'a'
'{} {} {{}}'.format(1, 'a'), '{1}{0}{1}'.format('a', 'b'), '{x!r} {y[name]} {y.age}'.format(x='a', y=people[0])
'{:>5}|{:é^6}|{:<4}|{:05}|{:+.1f}|{:,}|{:#x}|{:.1%}|{:.2}|{:08.2e}'.format('a', 'b', 1, -2, 2.25, 1234567, 255, 0.256, 'abc', 5.0)
'{} {}'.format(1)
'{'.format()
odd|tojson, odd|tojson(ensure_ascii=true), odd|tojson(true), d|tojson, (1, 2)|tojson
d|tojson(indent=2), d|tojson(indent=0), d|tojson(indent='\t', sort_keys=true), [[], {}]|tojson(indent=4)
d|tojson(separators=(',', ':')), d|tojson(indent=1, separators=[' ,', ' : '])
d.items()|tojson
numbers|select|tojson
d|tojson(colour=1)
s|upper(1)
'<a>' + odd|safe, odd|safe + '<', '<' ~ odd|safe, odd|e, odd|e|e, ('<'|safe|trim) + '<', ('<'|safe).strip() + '<'
'a\nb\n\nc\n'|indent, 'a\n\nb'|indent(2, true), 'a\n\nb'|indent('> ', blank=true), ''|indent(first=true)
'one two three four five'|truncate(12), 'one two three four five'|truncate(9, true, '…', 0), 'short'|truncate(4)
' 42 '|int, '4.9'|int, '-0x1f'|int(base=16), '1_0'|int, 'x'|int, '1e3'|float, '+.5'|float, 'x'|float(1), '--1'|int
2.5|round, 3.5|round, 2.675|round(2), 1250|round(-2), 2.1|round(0, 'ceil'), -2.15|round(1, 'floor')
words|sort, words|sort(true), words|sort(case_sensitive=true), words|unique|list, words|min, words|max(true)
people|sort(attribute='age,name')|map(attribute='name')|join, people|sort(attribute='age', reverse=true)|first
d|dictsort, d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), d|dictsort(reverse=true)
people|map(attribute='pet.kind')|list, people|map(attribute='admin', default=0)|list, people|map(attribute='x')|list
words|map('replace', 'p', 'b', count=1)|list, [[1, 2]]|map(attribute='1')|list, people|join('/', 'name')
people|selectattr('admin')|list, people|rejectattr('admin', 'defined')|list, people|selectattr('age', '>', 26)|list
numbers|select('odd')|list, numbers|reject('in', [1, 2])|list, numbers|select('equalto', 2)|first
'yes' if []|select else 'no', numbers|select is iterable, numbers|select is sequence, 2 in numbers|select
numbers|select|length
numbers|select('nope')|list
numbers|map('nope')|list
people|groupby('age'), people|groupby('pet.kind')|map(attribute='grouper')|list, (people|groupby('age'))[0].list
people|sum('age'), people|max(attribute='age'), [[1], [2]]|sum(start=[]), numbers|batch(2, 0)|list, numbers|slice(3, 0)|list
range(3)|list, range(1, 9, 3)|list, range(4, -1, -1)|list, range(5)[-1], range(9)[2:4]|list, range(0)|length
range(100001)|length
dict(a=1, **{'b': 2}), dict([('a', 1)], b=2), dict(d).zeta, range(*[1, 3])|list, namespace(a=1), namespace({'a': 2}).a
3 is divisibleby 3, 1 is not in [2], 'trim' is filter, 'odd' is test, nothing is sameas none, 1 is eq 1 and 2
strftime_now('%Y %% %z')|length, strftime_now is defined, strftime_now('%f')|length, strftime_now('')
raise_exception('no')
1|nope
1|nope if false
1 is nope
1 +
(1
1)
a b
'open
1 ? 2
""".strip().splitlines()

STATEMENTS = r"""
{% if 0 %}a{% elif none %}b{% elif 'x' %}c{% else %}d{% endif %}{% if 0: %}a{% else: %}b{% endif %}
{% for x in 'abc' %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length }}{% endfor %}
{% for x in numbers %}{{ loop.previtem }}<{{ x }}<{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{{ loop|length }}{% endfor %}
{% for p in people %}{{ loop.changed(p.age > 0) }}{{ loop['index'] }}{% endfor %}
{% for x in numbers if x > 1 %}{{ x }}/{{ loop.length }}{{ ',' if not loop.last }}{% endfor %}
{% set ns = namespace(done=false) %}{% for x in numbers if not ns.done %}{{ x }}{% set ns.done = x == 2 %}{% endfor %}
{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}a{% else %}c{% endfor %}{% for x in [1] if 0 %}{% else %}d{% endfor %}
{% for x in [1] %}{% break %}{% else %}a{% endfor %}{% for x in [1] %}{% continue %}{% else %}b{% endfor %}
{% for x in numbers %}{% if x == 1 %}{% continue %}{% elif x == 10 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% for x in 'ab' %}{% set outer = loop %}{% for y in 'cd' if loop.first %}{{ outer.index }}{{ loop.index }}{% endfor %}{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}
{% for a, b in [[1, 2, 3]] %}{% endfor %}
{% for x in nothing %}{% endfor %}
{% for x in 1, 2 %}{{ x }}{% endfor %}{{ x }}{{ loop }}
{% for n in tree recursive %}{{ n.n }}@{{ loop.depth }}({{ loop(n.c) }}){% endfor %}
{% set x = 0 %}{% for i in range(3) %}{{ x }}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}
{% for i in range(3) %}{% if i == 0 %}{% set y = 'set' %}{% endif %}[{{ y }}]{% endfor %}{{ y }}
{% if true %}{% set x = 1 %}{% endif %}{{ x }}{% set numbers = numbers[1:] %}{{ numbers }}
{% for i in [1] %}{{ numbers }}{% endfor %}{% set numbers = 2 %}{{ numbers }}
{% macro m() %}[{{ words }}]{% endmacro %}{{ m() }}{% set words = 2 %}{{ m() }}
{% macro m() %}[{{ words }}]{% endmacro %}{{ m() }}{% if true %}{% set words = 2 %}{% endif %}{{ m() }}
{% set a, b = 1, 2 %}{% set c = 1, %}{{ a, b, c }}{% set (e, f) = 'xy' %}{{ f }}
{% set ns = namespace(n=0) %}{% for x in numbers %}{% set ns.n = ns.n + x %}{% endfor %}{{ ns.n, ns['n'], ns.other }}
{% set ns = namespace() %}{% set ns.a, ns.b = 1, 2 %}{% set ns._c = 3 %}{% set ns.t %}x{% endset %}{{ ns.a, ns.b, ns._c, ns.t }}
{% set d.zeta = 2 %}
{% set d['zeta'] = 2 %}
{% set true = 1 %}
{% set x %} a{{ 1 }}{% set y = 2 %} {% endset %}[{{ x }}{{ y }}]{% set z | trim | upper %} a {% endset %}{{ z }}
{% filter upper | replace('A', 'b') %}a{% filter trim %} c {% endfilter %}{% endfilter %}
{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% set c = 3 %}{% endwith %}{{ a, b, c }}
{% generation %}{% set x = 1 %}a{{ x }}{% endgeneration %}{{ x }}{% print 1 %}
{% set g = numbers|select %}{{ g|first }}{{ g|list }}{{ g|list }}{% set j = joiner('+') %}{{ j() }}a{{ j() }}b
{% macro m(a, b=2, c=a) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=1, a=0) }}{{ m() }}{{ m(1, missing) }}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(b=2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, 3, x=4) }}{{ m(*[1, 2], **{'k': 0}) }}
{% macro f(n) %}{{ 1 if n < 2 else n * f(n - 1)|int }}{% endmacro %}{{ f(25) }}{{ f(3) + '<' }}
{% macro f(n) %}{% if n %}{% for x in [n] %}{{ f(n - 1) }}{% endfor %}{% endif %}.{% endmacro %}{{ f(100) }}
{% macro a() %}{{ b() }}{{ x }}{{ i }}{% set x = 9 %}{% endmacro %}{% macro b() %}b{% endmacro %}{% set x = 1 %}{% for i in [5] %}{{ a() }}{% endfor %}{{ x }}
{% macro a(v) %}{% macro b() %}{{ v }}{% endmacro %}{{ b() }}{% endmacro %}{{ a(1) }}{{ b is defined }}
{% macro add(ns) %}{% set ns.n = ns.n + 1 %}{% endmacro %}{% set c = namespace(n=1) %}{{ add(c) }}{{ c.n }}
{% macro m(t) %}<{{ t }}>{{ caller(1) }}{% endmacro %}{% set y = 2 %}{% call(x, z=3) m('b') %}{{ x, y, z }}{% endcall %}
{% macro m() %}{{ caller is defined }}{% endmacro %}{{ m() }}{% call m() %}{% endcall %}
{{ m() }}{% macro m() %}{% endmacro %}
{% if false %}{{ 1|nope }}{% endif %}fine
{% if true %}{{ 1|nope }}{% endif %}
{% if false %}{% for x in [] %}{{ 1|nope }}{% endfor %}{% endif %}
{% raw %}{{ a }}{% if %}{# b #}{% endraw %}{ { } % # {# {{ x }} {% #}}}
{% break %}
{% if 1 %}
{% endif %}
{% if 1 %}{% endfor %}
{% for x in y %}{% else %}{% else %}{% endfor %}
{% nope %}
{% %}
{{ }}
{# open
{% raw %}open
{% set x %}{{ s }}{% endset %}{% set s = 1 %}[{{ x }}]{% set words = words[0] %}{{ words }}
""".strip().splitlines()
