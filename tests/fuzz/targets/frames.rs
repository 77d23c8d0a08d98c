//! Any bytes give the same frames however they arrive, and no reader of a frame's body panics.

#![no_main]

use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use keyway_fuzz::error::Error;
use keyway_fuzz::wire::request::{Bind, Object, Parse};
use keyway_fuzz::wire::response::{self, Field, Tag};
use keyway_fuzz::wire::{Frame, Link, put_body, row};

/// The first `cut` bytes have been read already.
fn frames(input: &[u8], cut: usize) -> Vec<Frame> {
    let mut link = Link::new(tokio::io::join(&input[cut..], tokio::io::sink()), &input[..cut], 1 << 16);
    let mut found = Vec::new();
    loop {
        match link.take() {
            Ok(Some(frame)) => found.push(frame),
            Ok(None) if matches!(link.poll_fill(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(()))) => {}
            _ => return found,
        }
    }
}

fn bytes_of(frames: &[Frame]) -> BytesMut {
    let mut bytes = BytesMut::new();
    frames.iter().for_each(|frame| put_body(&mut bytes, frame.tag, &frame.body));
    bytes
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&cut, input)) = data.split_first() else { return };
    let whole = frames(input, input.len());
    assert!(input.starts_with(&bytes_of(&whole)));
    assert_eq!(bytes_of(&frames(input, usize::from(cut).min(input.len()))), bytes_of(&whole));
    for Frame { body, .. } in whole {
        let _ = (Parse::read(&body), Object::read(&body), Error::from_body(&body), Field::read_all(&body));
        let _ = (response::read_parameter_types(&body), Tag(body.clone()).plus(&Tag(body.clone())).rows());
        let _ = response::retyped_row_description(&mut BytesMut::new(), &body, |oid| oid);
        row::put_prefix(&mut BytesMut::new(), &body, row::fields(&body).count() / 2);
        if let Ok(Bind { arguments, .. }) = Bind::read(&body) {
            assert_eq!(arguments.values().count(), arguments.count());
            let _ = (arguments.results().codes(), arguments.results().check(3), arguments.owned());
        }
    }
});
