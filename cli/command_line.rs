//! Takes secrets out of this process's command line, which every account can read.

use std::io;

const HIDDEN: u8 = b'*';

/// Call it once the arguments are parsed, since it overwrites the process's only copy.
pub fn hide_from_process_list() -> io::Result<()> {
    let mut words: Vec<_> = std::env::args_os().map(|word| word.into_encoded_bytes()).collect();
    let given = words.join(&0);
    hide(&mut words);
    let shown = words.join(&0);
    if shown == given { Ok(()) } else { overwrite(&given, &shown) }
}

#[cfg(target_os = "linux")]
fn overwrite(given: &[u8], shown: &[u8]) -> io::Result<()> {
    unsafe extern "C" {
        /// The C library's pointer to the first argument.
        static program_invocation_name: *mut u8;
    }
    // SAFETY: The kernel lays the arguments and then the environment end to end, in writable memory
    // that lasts as long as the process. Each byte is read only if all before it were the arguments',
    // and no other thread has started.
    unsafe {
        let start = program_invocation_name;
        if !given.iter().enumerate().all(|(at, byte)| start.add(at).read() == *byte) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        start.copy_from(shown.as_ptr(), given.len());
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn overwrite(_: &[u8], _: &[u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Each word keeps its length.
fn hide(words: &mut [Vec<u8>]) {
    let mut flag = Vec::new();
    for word in words {
        let is_joined = word.starts_with(b"--") && word.contains(&b'=');
        let value_at = if is_joined { after(word, b"=") } else { 0 };
        let last = std::mem::replace(&mut flag, word.clone());
        let name = if is_joined { &flag[..value_at - 1] } else { &last };
        let value = &mut word[value_at..];
        let secret = match name {
            b"--token" => 0..value.len(),
            b"--env" => after(value, b"=")..value.len(),
            _ => {
                hide_in_url(value);
                continue;
            }
        };
        value[secret].fill(HIDDEN);
    }
}

/// A password, and a query, where signed URLs and databases keep theirs.
fn hide_in_url(word: &mut [u8]) {
    let rest_at = after(word, b"://");
    let rest = &mut word[rest_at..];
    if let Some(at) = rest.iter().rposition(|byte| *byte == b'@') {
        let password_at = after(&rest[..at], b":");
        rest[password_at..at].fill(HIDDEN);
    }
    let query_at = after(rest, b"?");
    rest[query_at..].fill(HIDDEN);
}

/// Where `mark` ends in `text`, or else where `text` does.
fn after(text: &[u8], mark: &[u8]) -> usize {
    text.windows(mark.len()).position(|it| it == mark).map_or(text.len(), |at| at + mark.len())
}

#[cfg(test)]
mod tests {
    #[test]
    fn tokens_variables_passwords_and_queries_are_hidden() {
        for (given, shown) in [
            ("run --token abc --token=abc -- x", "run --token *** --token=*** -- x"),
            ("run --env A=b=c --env=B=c --env C", "run --env A=*** --env=B=* --env C"),
            ("--file https://u:p@w@h/f?sig=1", "--file https://u:***@h/f?*****"),
            ("--database-url=postgres://u@h/d", "--database-url=postgres://u@h/d"),
            ("--url=https://rm:8088 a:b@c?d --=", "--url=https://rm:8088 a:b@c?d --="),
        ] {
            let mut words = Vec::from_iter(given.split(' ').map(Vec::from));
            super::hide(&mut words);
            assert_eq!(String::from_utf8(words.join(&b' ')).unwrap(), shown);
        }
    }
}
