//! Hides passwords in text that may quote what the user typed.

use percent_encoding::percent_decode_str;

pub(crate) const MASK: &str = "***";

/// Masks the password of every `scheme://user:password@host` and every `password=value`.
pub fn mask_passwords(text: &str) -> String {
    text.split_inclusive('\n').map(|line| mask_parameters(&mask_user_info(line))).collect()
}

fn mask_user_info(line: &str) -> String {
    let mut parts = line.split("://");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        result.push_str("://");
        // People leave `@`, `/` and spaces unescaped in passwords, so the mask runs to the last `@`.
        match (part.find(':'), part.rfind('@')) {
            (Some(colon), Some(at)) if colon < at => result.extend([&part[..=colon], MASK, &part[at..]]),
            _ => result.push_str(part),
        }
    }
    result
}

/// As in libpq's `key = value` form, blanks may surround the `=`, and a backslash escapes the next character.
fn mask_parameters(line: &str) -> String {
    let (mut result, mut rest) = (String::new(), line);
    while let Some((before, after)) = rest.split_once('=') {
        let value = after.trim_start_matches(' ');
        result += &rest[..rest.len() - value.len()];
        rest = value;
        if ends_with_password_key(before.trim_end_matches(' ')) {
            result += MASK;
            rest = &value[value_length(value)..];
        }
    }
    result + rest
}

/// In a URL, escapes may spell the key.
fn ends_with_password_key(text: &str) -> bool {
    let key = text.rsplit(['?', '&']).next().unwrap_or_default();
    percent_decode_str(key).map(|byte| byte.to_ascii_lowercase()).collect::<Vec<_>>().ends_with(b"password")
}

fn value_length(value: &str) -> usize {
    let is_quoted = value.starts_with('\'');
    let mut characters = value.char_indices().skip(is_quoted.into());
    while let Some((index, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '\'' if is_quoted => return index + 1,
            _ if !is_quoted && (character == '&' || character.is_whitespace()) => return index,
            _ => {}
        }
    }
    value.len()
}

#[cfg(test)]
mod tests {
    use super::mask_passwords;

    #[test]
    fn passwords_are_masked_wherever_they_stand() {
        assert_eq!(mask_passwords("bad 'postgres://app:s3@c/r et@db:5432/x'"), "bad 'postgres://app:***@db:5432/x'");
        assert_eq!(mask_passwords("postgres://db/x?Password=abc&user=u"), "postgres://db/x?Password=***&user=u");
        assert_eq!(mask_passwords("host=db password='a b' user=u"), "host=db password=*** user=u");
        assert_eq!(mask_passwords(r"password = 'a\' b' sslpassword=a\ b x"), "password = *** sslpassword=*** x");
    }

    #[test]
    fn text_without_a_password_is_kept() {
        for text in ["postgres://app@db:5432/x", "etcd://a:2379,b:2379/p\nask ann@example"] {
            assert_eq!(mask_passwords(text), text);
        }
    }
}
