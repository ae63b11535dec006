// Runs the suite's origin, the proxy and the suite's client, and counts the required tests that
// pass. `conformance` beside this file installs the suite and starts this.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { createServer } from 'node:http'
import { createRequire } from 'node:module'
import { resolve } from 'node:path'
import { createInterface } from 'node:readline'
import { pathToFileURL } from 'node:url'

/** @typedef {{id: string, kind?: string, browser_only?: boolean, depends_on?: string[]}} Test */
/** @typedef {Record<string, true | string[]>} Results */

/** The tests that the layer's guide lists as failing, with their reasons. */
const KNOWN_FAILURES = /^(stale-close-.*|.*-Set-Cookie2?|age-parse-prefix|headers-store-Transfer-Encoding)$/

const [suite, proxyProgram] = process.argv.slice(2).map(path => resolve(path))
/** @param {string} file */
const load = file => import(pathToFileURL(resolve(suite, file)).href)

// The suite's own server listens on every interface, so its handlers get a server here.
const handlers = new Map()
for (const name of ['config', 'state', 'test']) {
  handlers.set(name, (await load(`server/handle-${name}.mjs`)).default)
}
const origin = createServer((request, response) => {
  const [, name, ...rest] = request.url.split('?')[0].split('/')
  if (handlers.has(name)) handlers.get(name)(rest, request, response)
  else response.writeHead(404).end()
})
await once(origin.listen(0, '127.0.0.1'), 'listening')

const addresses = ['--listen', '127.0.0.1:0', '--origin', `http://127.0.0.1:${origin.address().port}`]
const proxy = spawn(proxyProgram, addresses, { stdio: ['ignore', 'pipe', 'ignore'] })
process.on('exit', () => proxy.kill())
proxy.on('exit', status => { throw new Error(`the proxy ended with status ${status}`) })
const [greeting] = await once(createInterface(proxy.stdout), 'line')

const groups = (await load('tests/index.mjs')).default
const { runTests, getResults } = await load('client/runner.mjs')
const fetch = createRequire(resolve(suite, 'cli.mjs'))('node-fetch')
await runTests(groups, fetch, false, greeting.split(' ').pop())

/** @type {Map<string, Test>} */
const tests = new Map(groups.flatMap(group => group.tests).map(test => [test.id, test]))
/** @param {string} kind @returns {string[]} */
const ofKind = kind => [...tests.values()]
  .filter(test => !test.browser_only && (test.kind ?? 'required') === kind).map(test => test.id)

/** Why a test, or one that it depends on, failed.
 * @param {Results} results @param {string} id @returns {string | undefined} */
function failure (results, id) {
  const missing = tests.get(id).depends_on?.find(other => failure(results, other))
  if (missing) return `depends on ${missing}`
  return results[id] === true ? undefined : String(results[id] ?? 'not run')
}

/** @param {string} name @param {Results} results */
function printScore (name, results) {
  const scores = ['required', 'optimal'].map(kind =>
    `${ofKind(kind).filter(id => !failure(results, id)).length} of ${ofKind(kind).length} ${kind}`)
  console.log(`${name}: ${scores.join(', ')}`)
}

const results = getResults()
for (const kind of ['optimal', 'required']) {
  for (const id of ofKind(kind).filter(id => failure(results, id))) {
    console.log(`${kind} ${id}: ${failure(results, id)}`)
  }
}
for (const name of ['squid', 'varnish', 'nginx']) {
  printScore(`${name}, as the suite records it`, JSON.parse(readFileSync(`${suite}/results/${name}.json`)))
}
printScore('herdless-tower', results)
const unexpected = ofKind('required').filter(id => failure(results, id) && !KNOWN_FAILURES.test(id))
if (unexpected.length) console.log(`Unexpected failures: ${unexpected.join(', ')}`)
process.exit(unexpected.length ? 1 : 0)
