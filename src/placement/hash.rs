//! Bob Jenkins's lookup3 hash, in the seeded 64-bit form that Postgres exposes as
//! `hashtextextended` and `hashint8extended`. Stored rows depend on these values for ever.

/// lookup3's `a`, `b` and `c`.
type State = [u32; 3];

fn start(length: usize, seed: u64) -> State {
    let state = [0x9e37_79b9_u32.wrapping_add(length as u32).wrapping_add(3_923_095); 3];
    if seed == 0 { state } else { mix(add(state, [(seed >> 32) as u32, seed as u32, 0])) }
}

fn add([a, b, c]: State, [x, y, z]: [u32; 3]) -> State {
    [a.wrapping_add(x), b.wrapping_add(y), c.wrapping_add(z)]
}

fn mix([mut a, mut b, mut c]: State) -> State {
    for turn in [4, 6, 8, 16, 19, 4] {
        (a, b, c) = (b, c.wrapping_add(b), a.wrapping_sub(c) ^ c.rotate_left(turn));
    }
    [a, b, c]
}

fn finish([mut a, mut b, mut c]: State) -> u64 {
    for turn in [14, 11, 25, 16, 4, 14, 24] {
        (c, a, b) = (a, b, (c ^ b).wrapping_sub(b.rotate_left(turn)));
    }
    // Seven turns leave the names one place round: `b` holds lookup3's c, and `a` its b.
    (u64::from(a) << 32) | u64::from(b)
}

fn words(block: &[u8; 12]) -> [u32; 3] {
    let word = |at: usize| u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]]);
    [word(0), word(4), word(8)]
}

pub fn bytes(input: &[u8], seed: u64) -> u64 {
    let (blocks, rest) = input.as_chunks::<12>();
    let state = blocks.iter().fold(start(input.len(), seed), |state, block| mix(add(state, words(block))));
    let mut last = [0; 12];
    last[..rest.len()].copy_from_slice(rest);
    let [a, b, c] = words(&last);
    finish(add(state, [a, b, c << 8]))
}

/// Folds the halves so that an `int8` hashes like the `int4` of the same value.
pub fn integer(value: i64, seed: u64) -> u64 {
    let high = (value >> 32) as u32;
    let folded = value as u32 ^ if value >= 0 { high } else { !high };
    finish(add(start(4, seed), [folded, 0, 0]))
}
