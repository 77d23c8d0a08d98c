//! Conversion tables, learned from a machine when an encoding is first used.
//!
//! Postgres's tables differ in small ways from every standard's and library's, so we copy its answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_postgres::SimpleQueryMessage;

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::sql::quote;
use crate::wire::charset::{Charset, Width};

/// At most one entry for each of Postgres's encodings.
static CHARSETS: Mutex<BTreeMap<String, Arc<OnceCell<Arc<Charset>>>>> = Mutex::new(BTreeMap::new());

pub fn known_charset(name: &str) -> Option<Arc<Charset>> {
    if name == "UTF8" {
        return None;
    }
    CHARSETS.lock().get(name)?.get().cloned()
}

/// `name` is spelled as Postgres reports it.
pub async fn load_charset(name: &str, catalog: &Catalog) -> Result<()> {
    let width = Width::of(name)
        .ok_or_else(|| Error::refusal(format!("client encoding {name} is not supported"), "Use UTF8."))?;
    let cell = Arc::clone(CHARSETS.lock().entry(name.to_owned()).or_default());
    cell.get_or_try_init(|| learn(name, width, catalog)).await.map(drop)
}

/// Gives two lists of hexadecimal pairs: `code:character`, with 0 for none, and `character:code`.
fn probe(name: &str, width: Width) -> String {
    let name = quote::literal(name);
    let codes = match width {
        Width::One => "generate_series(128, 255)",
        Width::Two => "generate_series(32768, 65535)",
        Width::ShiftJis => "generate_series(161, 223) UNION ALL SELECT generate_series(32768, 65535)",
        Width::EucJp => "generate_series(32768, 65535) UNION ALL SELECT generate_series(9412864, 9437183)",
    };
    // Only with several bytes does a character ever convert one way and not back.
    let characters = match width {
        Width::One => "split_part(p, ':', 2) FROM unnest(decoded) p WHERE p !~ ':0$'",
        _ => "to_hex(c) FROM generate_series(128, 65535) c WHERE c NOT BETWEEN 55296 AND 57343",
    };
    format!(
        "DO $$ DECLARE item text; pair text; decoded text[]; encoded text[]; BEGIN
            FOR item IN SELECT to_hex(code) FROM (SELECT {codes}) codes (code) LOOP
                BEGIN
                    pair := item || ':' || to_hex(ascii(convert_from(decode(item, 'hex'), {name})));
                    decoded := array_append(decoded, pair);
                EXCEPTION WHEN untranslatable_character THEN decoded := array_append(decoded, item || ':0');
                          WHEN character_not_in_repertoire THEN NULL;
                END;
            END LOOP;
            FOR item IN SELECT {characters} LOOP
                BEGIN
                    pair := item || ':' || encode(convert_to(chr(('x' || lpad(item, 8, '0'))::bit(32)::int), {name}), 'hex');
                    encoded := array_append(encoded, pair);
                EXCEPTION WHEN untranslatable_character THEN NULL;
                END;
            END LOOP;
            PERFORM set_config('keyway.charset', array_to_string(decoded, ' ') || ';' || array_to_string(encoded, ' '), true);
        END $$;
        SELECT current_setting('keyway.charset')"
    )
}

fn pairs(list: &str) -> impl Iterator<Item = (u32, u32)> {
    let number = |hex| u32::from_str_radix(hex, 16).ok();
    list.split(' ').filter_map(move |pair| pair.split_once(':').and_then(|(from, to)| number(from).zip(number(to))))
}

async fn learn(name: &str, width: Width, catalog: &Catalog) -> Result<Arc<Charset>> {
    let mut control = Err(Error::internal("the cluster has no machines"));
    for machine in catalog.snapshot().map.machines().iter() {
        control = catalog.control(machine).await;
        if control.is_ok() {
            break;
        }
    }
    let messages = control?.simple_query(&probe(name, width)).await?;
    let lists = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0)?.split_once(';'),
        _ => None,
    });
    let (decoded, encoded) = lists.ok_or_else(|| Error::internal(format!("a machine gave no table for {name}")))?;
    let character = |number| char::from_u32(number).filter(|_| number != 0);
    Ok(Arc::new(Charset {
        name: name.to_owned(),
        width,
        characters: pairs(decoded).map(|(code, number)| (code, character(number))).collect(),
        codes: pairs(encoded).filter_map(|(number, code)| Some((character(number)?, code))).collect(),
    }))
}
