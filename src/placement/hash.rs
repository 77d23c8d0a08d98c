//! Bob Jenkins's lookup3 hash, in the seeded 64-bit form that Postgres exposes as
//! `hashtextextended` and `hashint8extended`. Stored rows depend on these values for ever.

struct State {
    a: u32,
    b: u32,
    c: u32,
}

impl State {
    fn new(length: usize, seed: u64) -> Self {
        let start = 0x9e37_79b9_u32.wrapping_add(length as u32).wrapping_add(3_923_095);
        let mut state = Self { a: start, b: start, c: start };
        if seed != 0 {
            state.add([(seed >> 32) as u32, seed as u32, 0]);
            state.mix();
        }
        state
    }

    fn add(&mut self, [a, b, c]: [u32; 3]) {
        self.a = self.a.wrapping_add(a);
        self.b = self.b.wrapping_add(b);
        self.c = self.c.wrapping_add(c);
    }

    fn mix(&mut self) {
        let Self { mut a, mut b, mut c } = *self;
        for turn in [4, 6, 8, 16, 19, 4] {
            (a, b, c) = (b, c.wrapping_add(b), a.wrapping_sub(c) ^ c.rotate_left(turn));
        }
        *self = Self { a, b, c };
    }

    fn finish(self) -> u64 {
        let Self { mut a, mut b, mut c } = self;
        for turn in [14, 11, 25, 16, 4, 14, 24] {
            (c, a, b) = (a, b, (c ^ b).wrapping_sub(b.rotate_left(turn)));
        }
        // Seven turns leave the names one place round: `b` holds lookup3's c, and `a` its b.
        (u64::from(a) << 32) | u64::from(b)
    }
}

fn words(block: &[u8; 12]) -> [u32; 3] {
    let word = |at: usize| u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]]);
    [word(0), word(4), word(8)]
}

pub fn bytes(input: &[u8], seed: u64) -> u64 {
    let mut state = State::new(input.len(), seed);
    let (blocks, rest) = input.as_chunks::<12>();
    for block in blocks {
        state.add(words(block));
        state.mix();
    }
    let mut last = [0; 12];
    last[..rest.len()].copy_from_slice(rest);
    let [a, b, c] = words(&last);
    state.add([a, b, c << 8]);
    state.finish()
}

/// Folds the halves so that an `int8` hashes like the `int4` of the same value.
pub fn integer(value: i64, seed: u64) -> u64 {
    let high = (value >> 32) as u32;
    let folded = value as u32 ^ if value >= 0 { high } else { !high };
    let mut state = State::new(4, seed);
    state.add([folded, 0, 0]);
    state.finish()
}
