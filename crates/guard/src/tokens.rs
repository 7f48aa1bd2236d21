//! The tokens that a process accepts: one `NAME ROLE TOKEN` on each line. Only their digests are kept.

use std::fmt;
use std::sync::Arc;

use metasrv_net::internal::MAX_TOKEN_BYTES;
use sha2::{Digest as _, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::access::Role;
use crate::limits::{MAX_NAME_BYTES, MAX_TOKENS, MIN_TOKEN_BYTES};

type Digest = [u8; 32];

#[derive(Clone, Default)]
pub(crate) struct Tokens(Vec<(Digest, Holder)>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Holder {
    pub name: Arc<str>,
    pub role: Role,
}

impl Tokens {
    /// No error quotes the line: with its fields in the wrong order, any of them may be the secret.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut entries, mut numbers) = (Vec::<(Digest, Holder)>::new(), Vec::new());
        for (number, line) in (1..).zip(text.lines()) {
            let Some(entry) = parse_line(line).map_err(|reason| format!("line {number}: {reason}"))? else { continue };
            if let Some(earlier) = entries.iter().position(|(digest, _)| *digest == entry.0) {
                return Err(format!("line {number}: line {} has the same token. Give each its own", numbers[earlier]));
            }
            if entries.len() == MAX_TOKENS {
                return Err(format!("line {number}: the limit is {MAX_TOKENS} tokens"));
            }
            entries.push(entry);
            numbers.push(number);
        }
        if entries.is_empty() {
            return Err("it lists no token. Write one NAME ROLE TOKEN on each line".into());
        }
        Ok(Self(entries))
    }

    pub fn add(&mut self, name: &str, role: Role, secret: &str) {
        self.0.push((digest(secret), Holder { name: name.into(), role }));
    }

    /// Takes as long for a near miss as for a far one, and for the first token as for the last.
    pub fn find(&self, secret: &str) -> Option<Holder> {
        let (presented, mut found) = (digest(secret), u32::MAX);
        for (index, (listed, _)) in (0u32..).zip(&self.0) {
            found.conditional_assign(&index, listed[..].ct_eq(&presented[..]));
        }
        self.0.get(found as usize).map(|(_, holder)| holder.clone())
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(_, holder)| holder)).finish()
    }
}

fn digest(secret: &str) -> Digest {
    Sha256::digest(secret).into()
}

fn parse_line(line: &str) -> Result<Option<(Digest, Holder)>, String> {
    let fields: Vec<&str> = line.split_whitespace().take_while(|field| !field.starts_with('#')).collect();
    let (name, role, token) = match fields[..] {
        [] => return Ok(None),
        [name, role, token] => (name, role, token),
        _ => return Err("write NAME ROLE TOKEN, with blanks between them".into()),
    };
    let role = Role::parse(role)
        .ok_or("the role, which comes second, must be admin, read-write, read-only, metrics or node")?;
    if name.len() > MAX_NAME_BYTES || !name.chars().all(|c| c.is_alphanumeric() || "-_.@:/+".contains(c)) {
        return Err(format!(
            "the name, which comes first, may have {MAX_NAME_BYTES} letters, digits and - _ . @ : / +"
        ));
    }
    Ok(Some((parse_token(token)?, Holder { name: name.into(), role })))
}

fn parse_token(token: &str) -> Result<Digest, String> {
    if let Some((_, hex)) = token.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("sha256")) {
        let digits: Option<Vec<u8>> = hex.chars().map(|digit| Some(digit.to_digit(16)? as u8)).collect();
        let digits = digits.filter(|digits| digits.len() == 64).ok_or("write 64 hexadecimal digits after sha256:")?;
        let listed = std::array::from_fn(|index| digits[2 * index] << 4 | digits[2 * index + 1]);
        // What a script gets from a variable that is not set.
        return if listed == digest("") { Err("this is the digest of an empty token".into()) } else { Ok(listed) };
    }
    if !(MIN_TOKEN_BYTES..=MAX_TOKEN_BYTES).contains(&token.len()) || !token.bytes().all(|b| b.is_ascii_graphic()) {
        return Err(format!(
            "the token must have {MIN_TOKEN_BYTES} to {MAX_TOKEN_BYTES} printable ASCII characters. Make one with: \
             openssl rand -hex 32"
        ));
    }
    Ok(digest(token))
}

#[cfg(test)]
mod tests {
    use metasrv_net::internal::File;

    use super::*;

    const SECRET: &str = "hunter2-hunter2-hunter2";
    const DIGEST_OF_ABC: &str = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";

    #[test]
    fn every_saved_form_reads_like_the_clean_one() {
        let clean = format!("# people\n\nann\tADMIN  {SECRET} # on call\n  zoë Read-Only SHA256:{DIGEST_OF_ABC}");
        let windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms: [Vec<u8>; 4] = [clean.replace('\n', "\r").into(), clean.into(), windows.into(), utf16];
        for bytes in forms {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let tokens = Tokens::parse(&File::new("--auth-file", file.path()).read().unwrap()).unwrap();
            assert_eq!(tokens.find(SECRET), Some(Holder { name: "ann".into(), role: Role::Admin }));
            assert_eq!(tokens.find("abc"), Some(Holder { name: "zoë".into(), role: Role::ReadOnly }));
            for wrong in ["", &SECRET[1..], &SECRET.to_uppercase(), &format!("SHA256:{DIGEST_OF_ABC}")] {
                assert_eq!(tokens.find(wrong), None);
            }
        }
    }

    #[test]
    fn a_bad_line_is_refused_by_number_without_its_secret() {
        for (line, reason) in [
            (SECRET.to_owned(), "NAME ROLE TOKEN"),
            (format!("bob admin {SECRET} more"), "NAME ROLE TOKEN"),
            (format!("bob {SECRET} admin"), "the role"),
            (format!("bob(ann) admin {SECRET}x"), "the name"),
            (format!("{SECRET} admin bob"), "16 to 512"),
            (format!("bob admin {SECRET}é"), "ASCII"),
            (format!("bob admin sha256:{SECRET}"), "64 hexadecimal"),
            (format!("bob node {SECRET}"), "line 1 has the same token"),
        ] {
            let error = Tokens::parse(&format!("ann admin {SECRET}\n\n{line}\n")).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(reason) && !error.contains("hunter2"), "{error}");
        }
        assert!(Tokens::parse("# nobody\n").unwrap_err().contains("no token"));
    }

    #[test]
    fn the_number_of_tokens_is_bounded() {
        let lines = |count| (0..count).map(|index| format!("n node {SECRET}{index}\n")).collect::<String>();
        assert!(Tokens::parse(&lines(MAX_TOKENS)).unwrap().find(&format!("{SECRET}999")).is_some());
        assert!(Tokens::parse(&lines(MAX_TOKENS + 1)).unwrap_err().contains("the limit is"));
    }
}
