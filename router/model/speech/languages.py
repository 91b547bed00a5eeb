"""Whisper's languages. A request gives a code, and OpenAI's replies have the English name."""

import re

_LANGUAGES = """
    af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian
    bg:bulgarian bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish
    de:german el:greek en:english es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese
    fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian
    ht:haitian_creole hu:hungarian hy:armenian id:indonesian is:icelandic it:italian ja:japanese
    jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean la:latin lb:luxembourgish
    ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori mk:macedonian ml:malayalam
    mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali nl:dutch nn:nynorsk
    no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese ro:romanian ru:russian
    sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali sq:albanian
    sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen
    tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba
    yue:cantonese zh:chinese"""
NAMES = {code: name.replace("_", " ") for code, name in re.findall(r"(\w+):(\w+)", _LANGUAGES)}
# Also the ISO 639-1 codes that Whisper spells otherwise.
_CODES = {name: code for code, name in NAMES.items()} | {"jv": "jw", "nb": "no"}


def language_code(given: str) -> str:
    """Returns Whisper's code for a name, a code or a locale such as en-US. "auto" gives none."""
    bare = re.split("[-_]", given.strip().lower())[0]
    return "" if bare == "auto" else _CODES.get(bare, bare)
