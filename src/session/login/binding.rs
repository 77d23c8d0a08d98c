//! Which certificates a login can be bound to.
//!
//! Both sides hash the certificate as its signature says. Clients bind whenever it is offered, so offering
//! it where pgwire would guess the hash would lock them all out.

const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";
const SHA_256: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x01";

/// The content of the first DER element, and what follows it.
fn element(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&[_tag, first], rest) = der.split_first_chunk()?;
    if first < 0x80 {
        return rest.split_at_checked(first.into());
    }
    let (length, rest) = rest.split_at_checked((first & 0x7f).into())?;
    rest.split_at_checked(length.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

/// Its OID and its parameters.
fn signature_algorithm(certificate: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_signed_part, rest) = element(element(certificate)?.0)?;
    element(element(rest)?.0)
}

pub(super) fn is_possible(certificate: &[u8]) -> bool {
    let Some((oid, parameters)) = signature_algorithm(certificate) else { return false };
    match oid.split_last() {
        // With SHA-1, SHA-256, SHA-384 or SHA-512.
        Some((5 | 11..=13, RSA) | (2..=4, ECDSA)) => true,
        // PSS names its hash in the parameters.
        Some((10, RSA)) => parameters.windows(SHA_256.len()).any(|window| window == SHA_256),
        _ => false,
    }
}
