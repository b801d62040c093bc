"""The texts that `verify` reads. The two passages were written for it, so no model has learnt them by heart."""

PASSAGES = {
    "English": (
        "The ferry to the island leaves at seven in the morning, and in winter it is often the only boat of the day. "
        "Most of the passengers know one another. The teacher takes the seat by the window and corrects her pupils' "
        "homework, while the doctor drinks his coffee and reads the newspaper. When the wind is too strong, the "
        "captain stays in the harbour, and the children on the island get an unexpected holiday. Nobody complains "
        "about that, except their parents."
    ),
    "Japanese": (
        "私の祖母は、山のふもとの小さな町で五十年近くパン屋を続けています。"
        "毎朝四時に起きて生地をこね、七時になると店の前に看板を出します。"
        "最初のお客さんは、たいてい駅へ向かう高校生です。"
        "雨の日は人が少ないので、祖母は常連のお客さんとお茶を飲みながら、昔の話をして過ごします。"
        "私も夏休みになると店を手伝いに行きますが、まだ祖母のようにおいしいパンを焼くことはできません。"
    ),
}
# Tokenizer classes differ in how they split numbers, capitals, white space and symbols, and in what they normalise.
TOKENIZER_PROBES = [
    *PASSAGES.values(),
    "1234",
    "In 2019 it cost $1,234.50, or 9876543210 yen. I'LL pay; they've said camelCase and HTTPServer.",
    "  def f(x):\r\n\t\treturn {'a/b': x}  \n\n\n      ",
    "Cafe\u0301 caf\u00e9 \uff21\uff11\u3000汉字中文 Привет 😀👍🏽",
]
