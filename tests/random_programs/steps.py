"""The lines that programs are made of. `drawing.Blanks` says what fills each blank."""

POINTWISE = """
{a} {arithmetic} {b}
{a} {arithmetic} {number}
{number} {arithmetic} {a}
{a} {arithmetic} {size}
{offset} - {a}
{a} {division} {divisor}
{a} {division} {size}
{a} {division} ({b}.abs() + 1)
torch.div({a}, {divisor}, rounding_mode='trunc')
torch.fmod({a}, {size})
torch.add({a}, {b}, alpha={small})
{a} {comparison} {b}
{a} {comparison} {number}
{a} {comparison} {offset}
({a} > 0) {logic} ({b} < 1)
{a} {logic} {b}
~{a}
-{a}
{a} ** 2
{a}.{unary}()
{a}.clamp({offset}, {size})
{a}.clamp(min={number})
torch.{extreme}imum({a}, {b})
{finite}.to({dtype})
{finite}.type_as({b})
torch.where({a} > 0, {a}, {b})
torch.where({b} > 0, {number}, {a})
torch.where({a}.bool(), {size}, {number})
"""
MASKS = """
{a}.masked_fill({b} > 0, {infinity})
{a}.masked_fill({b} < 0, {offset})
torch.where({b} > 0, {a}, {infinity})
{a} + torch.full({a}.shape[-2:], -torch.inf).triu({offset})
{a}.masked_fill(torch.arange({a}.shape[-1]) >= {size}, {infinity})
{a}.nan_to_num(0.0, 4.0, -4.0)
{a}.tril({offset})
{a}.triu({offset})
"""
VIEWS = """
{a}[{before}{offset}:]
{a}[{before}:{offset}]
{a}[{before}{offset}:{offset2}:{small}]
{a}[{before}::{small}]
{a}[{before}{index}]
{a}[{before}None]
{a}.narrow({axis}, {index}, 1)
{a}.roll({offset}, {axis})
{a}.roll({offset})
{a}.flip({axis})
{a}.transpose({axis}, {axis2})
{a}.flatten({axis})
{a}.reshape({a}.shape[-1], -1)
{a}.unsqueeze({axis}).expand(*{a}.shape[:{axis}], {size}, *{a}.shape[{axis}:])
{a}.expand_as({b})
{a}.repeat({size}, *[1] * {a}.ndim)
{a}.tile({small})
{a}.repeat_interleave({small}, {axis})
{a}.chunk(2, {axis})[-1]
{a}.split([1, {a}.shape[{axis}] - 1], {axis})[1]
{a}.tensor_split([{offset}], {axis})[1]
{a}.diagonal({offset}, -2, -1)
{a}.unfold({axis}, 2, {small})
torch.cat([{a}, {b}], {axis})
torch.cat([{a}[{before}{offset}:], {a}[{before}:{offset2}]], {axis})
torch.stack([{a}, {b}], {axis})
F.pad({a}, ({offset}, {small}), value={number})
F.pad({a}, (0, -{a}.shape[-1] % 4))
F.pad({a}[None], (1, {small}), mode={padding})
"""
INDEXING = """
{a}.gather({axis}, {positions})
{a}.index_select({axis}, {order})
{a}[{before}{order} - {a}.shape[{axis}]]
{a}.scatter({axis}, {positions}, {number})
{a}.scatter_add({axis}, {positions}, {a})
{a}.scatter_reduce({axis}, {positions}, {a}, 'a{extreme}')
{a}.index_add({axis}, {order}, {a}.index_select({axis}, {order}))
{a}.index_fill({axis}, {order}, {number})
F.one_hot({finite}.long() % 3, 3)
F.embedding(torch.arange({size}) % {a}.shape[0], {a})
{a}.clone(); {out}[{before}{offset}:{offset2}] = {number}
{a}.clone(); {out}[{before}{offset}::{small}] *= 2
{a}.clone(); {out}[{before}{index}] = {size}
{a}.clone(); {out}[{before}1:] = {a}[{before}:-1]
{a}.clone(); {out}[{b} > 0] = {number}
{a}.clone(); {out} += {b}
"""
CREATION = """
{a} + torch.arange({a}.shape[-1], dtype={dtype})
{a}[..., None] * torch.arange({offset}, {size} + 30, 7)
{a}.sum() + torch.arange({size}, {offset}, -{small})
{a}.new_full(({size}, 2), {offset})
torch.full_like({a}, {size}, dtype={dtype})
{a} * torch.eye(*{a}.shape[-2:], dtype={dtype})
{a} + torch.linspace(0, {a}.shape[-1] - 1, {a}.shape[-1]).round()
"""
REDUCTIONS = """
{a}.{reduction}({axis}, keepdim={flag})
{a}.{reduction}()
{a}.{extreme}({axis})[{bit}]
{a}.sum({axis}, dtype=torch.float32)
{a}.count_nonzero({axis})
{a}.cumsum({axis})
{a}.sign().cumprod({axis})
{a}.cum{extreme}({axis})[{bit}]
{a}.diff(dim={axis})
{a}.sort(dim={axis}, descending={flag}, stable=True)[{bit}]
{a}.topk(min({size}, {a}.shape[{axis}]), {axis})[0]
torch.bucketize({a}, torch.tensor([-2.0, 0.0, 3.0]), right={flag})
"""
LAYERS = """
{finite} @ {finite}.transpose(-1, 0 if {a}.ndim < 2 else -2)
F.max_pool1d({a}.flatten(0, -2), 2, {small}, {bit}, ceil_mode={flag})
F.avg_pool2d({finite}[None], 2, {small}, {bit}, ceil_mode={flag})
F.conv1d({finite}.flatten(0, -2)[:, None].float(), torch.ones(2, 1, 3), None, {small}, 2)
F.interpolate({a}.flatten(0, -2)[None], size={size})
torch.fake_quantize_per_tensor_affine({finite}.float(), 0.5, {index}, -128, 127)
"""
EXACT = (POINTWISE + MASKS + VIEWS + INDEXING + CREATION + REDUCTIONS + LAYERS).replace("\n\n", "\n")

# These round, so they only come last: no later step can turn their last bit into a whole step.
ROUNDING = """
{a}.softmax({axis})
{a}.log_softmax({axis})
{a}.logsumexp({axis})
{a}.logcumsumexp({axis})
{a}.mean({axis})
{finite}.float().var({axis}, correction=0)
{a}.sigmoid()
{a}.tanh()
{a} / {size}
{a} * {size} ** -0.5
F.layer_norm({finite}.float(), {a}.shape[-1:], eps=0.01)
F.normalize({finite}.float(), dim={axis})
F.scaled_dot_product_attention(*[{finite}[None].float().sign()] * 3, is_causal={flag})
"""
