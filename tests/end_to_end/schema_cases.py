"""JSON Schemas that must be enforced, and others that must be refused."""

import random

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
FORMATS += ["uri-reference", "json-pointer", "relative-json-pointer"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def pet(kind, **more):
    return record(kind={"const": kind}, **more)


# These hold no references, so they can be put inside others.
PARTS = [
    *(STRING, INTEGER, NUMBER, BOOLEAN, NULL, {}, {"type": "object"}, {"type": "array", "minItems": 1}),
    *({"type": "string", "format": name} for name in FORMATS),
    STRING | {"format": "uri", "minLength": 1, "maxLength": 2083},
    STRING | {"format": "password", "maxLength": 5},
    STRING | {"minLength": 3, "maxLength": 6},
    STRING | {"minLength": 4},
    STRING | {"maxLength": 500},
    *(
        STRING | {"pattern": pattern}
        for pattern in [
            r"^[A-Z]{2}-\d{3}$",
            r"^.{2,8}$",
            r"^.{1,300}$",
            r"^é.ü[α-ω]+🦩$",
            r"^a$|^b\-\_$",
            r"^[^a-z]\S\w$",
            r"ab+c",
            r"^x(-[0-9]+)?(a+b){0,2}(c*d)*$",
        ]
    ),
    INTEGER | {"minimum": -15, "maximum": 342},
    INTEGER | {"exclusiveMinimum": 7, "exclusiveMaximum": 10},
    INTEGER | {"multipleOf": 7, "minimum": 1, "maximum": 100},
    INTEGER | {"format": "int32", "minimum": 0},
    NUMBER | {"minimum": -0.5, "exclusiveMaximum": 1.25},
    {"minimum": 3, "maximum": 4},
    {"maxLength": 2},
    {"enum": ["red", 'a "b"', "größe", "a/b\n"]},
    {"enum": [1, 2.5, None, True, [1], {"a": "b"}]},
    {"type": "string", "enum": ["a", 1, None]},
    {"const": {"title": "x", "n": [0.1]}},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": ["integer", "boolean"], "minimum": 5},
    {"anyOf": [INTEGER, STRING], "minimum": 10, "maxLength": 1},
    {"anyOf": [STRING, NULL], "type": "string"},
    {"oneOf": [STRING, array(BOOLEAN), NULL]},
    {"oneOf": [pet("cat", lives=INTEGER), pet("dog", barks=BOOLEAN)]},
    {"oneOf": [record(a=NULL), record(b=NULL)]},
    {"allOf": [record(a=INTEGER | {"minimum": 3}), record(a={"maximum": 5}, b=BOOLEAN)]},
    {"allOf": [NUMBER | {"minimum": 1}, INTEGER | {"maximum": 9}]},
    {"properties": {"a": NULL, "b": NULL}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    array(INTEGER, minItems=2, maxItems=4),
    array(array(BOOLEAN, maxItems=2), maxItems=2, uniqueItems=False),
    {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2},
    {"type": "array", "prefixItems": [NULL], "items": BOOLEAN, "minItems": 3},
    {"type": "object", "required": ["unlisted"]},
    {"type": "object", "required": ["x"], "additionalProperties": BOOLEAN},
    {"type": "object", "properties": {"a": BOOLEAN, "b": NULL, "c": False}, "minProperties": 1},
    {"type": "object", "properties": {"a": BOOLEAN, "b": NULL, "c": NULL}, "maxProperties": 1},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1},
    {"type": "object", "patternProperties": {"^x[0-9]$": NULL}, "additionalProperties": False},
    {"type": "object", "propertyNames": {"enum": ["p", "q"]}, "additionalProperties": BOOLEAN},
    record(**{'quo"te': NULL, "größe": BOOLEAN, "": NULL, "pattern": NULL, "enum": NULL, "$ref": NULL}),
    record(first=record(title=INTEGER), second=record(title=BOOLEAN)),
]

WITH_REFERENCES = [
    record(value=BOOLEAN, next={"anyOf": [{"$ref": "#"}, NULL]}),
    {"$ref": "#/definitions/a~1b", "definitions": {"a/b": array({"$ref": "#/definitions/a~1b"}, maxItems=2)}},
    record(n={"$ref": "#/$defs/n", "maximum": 12}) | {"$defs": {"n": INTEGER | {"minimum": 10}}},
    record(n={"allOf": [{"$ref": "#/$defs/n"}], "title": "N"}) | {"$defs": {"n": NULL, "x": {"not": {}}}},
    {
        "oneOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/node"}],
        "$defs": {"leaf": pet("leaf"), "node": pet("node", child={"$ref": "#"})},
    },
]


def composed(seed):
    dice = random.Random(seed)
    parts = {f"p{index}": dice.choice(PARTS) for index in range(3)}
    parts["list"] = array({"anyOf": dice.sample(PARTS, 2)}, maxItems=2)
    return record(**parts) | {"required": dice.sample(list(parts), 2), "additionalProperties": False}


ENFORCED = PARTS + WITH_REFERENCES + [composed(seed) for seed in range(30)]


def nested(depth):
    return array(nested(depth - 1)) if depth else NULL


# Each with what the refusal must mention.
REFUSED = [
    (STRING | {"pattern": "^([a-c$"}, "^([a-c$"),
    (STRING | {"pattern": "^(?!a).+$"}, "ookahead"),
    (STRING | {"pattern": '^a"b$'}, "pattern"),
    (STRING | {"pattern": "^[ -~]{1,300}$"}, "JSON escapes"),
    (STRING | {"pattern": "a+", "maxLength": 3}, "maxLength"),
    (STRING | {"format": "regex"}, "regex"),
    (STRING | {"format": "email", "maxLength": 8}, "maxLength"),
    (record(tags=array(STRING, uniqueItems=True)), "uniqueItems cannot be enforced (at #/properties/tags)"),
    (array(STRING, contains={"const": "a"}), "contains"),
    ({"not": STRING}, "not"),
    ({"if": STRING, "then": {"maxLength": 1}}, "if"),
    (record(a=NULL) | {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    (NUMBER | {"multipleOf": 0.5}, "multipleOf"),
    (INTEGER | {"multipleOf": 3, "minimum": 1}, "multipleOf"),
    ({"oneOf": [INTEGER, NUMBER]}, "oneOf"),
    ({"allOf": [record(a=NULL) | {"additionalProperties": False}, record(b=NULL)]}, "additionalProperties"),
    ({"enum": ["a", "bc"], "minLength": 2}, "minLength"),
    (record(a=NULL) | {"patternProperties": {"a": STRING}}, "patternProperties"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    ({"$ref": "other.json"}, "other.json"),
    ({"$ref": "#"}, "circle"),
    ({"type": "text"}, "text"),
    ({"type": "string", "enum": [1]}, "no value"),
    (INTEGER | {"minimum": 2, "maximum": 1}, "min"),
    (nested(40), "32 deep"),
    ({"anyOf": [NULL] * 10_001}, "10000 parts"),
    (STRING | {"description": "x" * 600_000}, "512"),
]
